"""What OpenAI's clients send. A field that a job cannot honour is refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_EMBEDDING_INPUTS = 2048


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Fields that a job has no match for, and the values with which they ask for nothing.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: x for name, x in given.items() if x is not None and x not in cls.idle.get(name, ())}


class EmbeddingRequest(Strict):
    idle: ClassVar = {"dimensions": (0,)}

    model: str
    input: list[str] = Field(min_length=1, max_length=MAX_EMBEDDING_INPUTS, description="A string, or a list.")
    modality: Literal["text", "image", "video"] | None = Field(
        None, description="Unless it is text, `input` has addresses. Without it, texts and data addresses."
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's own.")
    user: str = ""

    @field_validator("input", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(x, int | list) for x in given):
            raise ValueError("token ids are those of another model; send the text itself")
        return [given] if isinstance(given, str) else given


class Address(Strict):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImagePart(Strict):
    type: Literal["image_url"]
    address: Address = Field(alias="image_url")


class VideoPart(Strict):
    type: Literal["video_url"]
    address: Address = Field(alias="video_url")


class ChatMessage(Strict):
    idle: ClassVar = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] = Field(
        min_length=1, description="A string, or a list of parts."
    )

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given


class StreamOptions(Strict):
    idle: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False


class ChatRequest(Strict):
    idle: ClassVar = {
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    user: str = ""

    # The parameters of `caption` that go by the same name. The task checks their ranges.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    no_repeat_ngram_size: int | None = None
    max_tiles: int | None = None
    frames: int | None = None
    fps: float | None = None
    start: float | None = None
    end: float | None = None
    sampling: str | None = None
