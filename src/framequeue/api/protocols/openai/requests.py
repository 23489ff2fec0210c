"""What OpenAI's clients send. A field that a job cannot honour is refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_EMBEDDING_INPUTS = 2048


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Fields that a job has no match for, and the values with which they ask for nothing.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that ask nothing of the answer, whatever their value.
    ignored: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: x for name, x in given.items() if not cls._asks_nothing(name, x)}

    @classmethod
    def _asks_nothing(cls, name: str, value: Any) -> bool:
        return value is None or name in cls.ignored or value in cls.idle.get(name, ())


class EmbeddingRequest(Strict):
    idle: ClassVar = {"dimensions": (0,)}
    ignored: ClassVar = {"user"}

    model: str
    input: list[str] = Field(min_length=1, max_length=MAX_EMBEDDING_INPUTS, description="A string, or a list.")
    modality: Literal["text", "image", "video"] | None = Field(
        None, description="Unless it is text, `input` has addresses. Without it, texts and data addresses."
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's own.")

    @field_validator("input", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(x, int | list) for x in given):
            remedy = "send the text itself, as LangChain does with check_embedding_ctx_length=False"
            raise ValueError(f"token ids are those of another model; {remedy}")
        return [given] if isinstance(given, str) else given


class Address(Strict):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class Part(Strict):
    ignored: ClassVar = {"prompt_cache_breakpoint", "cache_control"}


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImagePart(Part):
    type: Literal["image_url"]
    address: Address = Field(alias="image_url")


class VideoPart(Part):
    type: Literal["video_url"]
    address: Address = Field(alias="video_url")


class ChatMessage(Strict):
    idle: ClassVar = {"annotations": ([],), "tool_calls": ([],)}
    # LiteLLM adds the last to each reply, which then comes back as a turn of the conversation.
    ignored: ClassVar = {"name", "cache_control", "provider_specific_fields"}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] = Field(
        min_length=1, description="A string, or a list of parts."
    )

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given


class StreamOptions(Strict):
    ignored: ClassVar = {"include_obfuscation"}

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
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "store": (False,),
    }
    ignored: ClassVar = {
        *("user", "safety_identifier", "metadata"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction", "service_tier"),
        # A model is free to call none of the tools on offer. Open WebUI offers its own with every request.
        *("tools", "functions", "parallel_tool_calls"),
    }

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)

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

    @classmethod
    def _asks_nothing(cls, name: str, value: Any) -> bool:
        match name, value:
            case "tool_choice", {"allowed_tools": {"mode": "auto"}}:
                return True
        return super()._asks_nothing(name, value)
