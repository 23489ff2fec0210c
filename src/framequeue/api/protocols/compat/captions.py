"""The JSON protocols of a BLIP-2 server and of a video description server. Any captioning model can serve them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from framequeue.api.protocols.model_request import ModelRequest, picture_address, read_message
from framequeue.models.interface import evenly
from framequeue.schema.errors import validated
from framequeue.schema.request import Input

VIDEO_PROMPT = "Please describe this video in detail."
VIDEO_FRAMES = 10


class GenerateText(BaseModel):
    """`temperature` is taken and not used, since that server always decodes greedily."""

    mode: Literal["generate_text"]
    image: str
    input_text: str = ""
    max_new_tokens: int | None = None
    stop: str | list[str] | None = None


class ContinuationLikelihood(BaseModel):
    mode: Literal["get_continuation_likelihood"]
    image: str
    prompt: str
    continuation: str


class PictureMessage(BaseModel):
    inputs: Annotated[GenerateText | ContinuationLikelihood, Field(discriminator="mode")]


class VideoParameters(BaseModel):
    model_config = ConfigDict(extra="allow")  # The task checks the rest, and names what it cannot honour.

    prompt: str = VIDEO_PROMPT
    max_new_tokens: int = 256
    top_k: int = 100
    top_p: float = 0.1
    temperature: float = 0.1
    no_repeat_ngram_size: int = 3


class VideoMessage(BaseModel):
    images: list[str] = Field(min_length=1)
    parameters: dict[str, Any] | None = None


async def answer_about_picture(call: ModelRequest) -> dict[str, Any]:
    asked = (await read_message(call, PictureMessage)).inputs
    picture = Input(url=picture_address(asked.image))
    if isinstance(asked, GenerateText):
        params = asked.model_dump(include={"max_new_tokens"}, exclude_none=True)
        params.update(prompt=asked.input_text, stop=asked.stop or [], sampling="exact")
        return {"output_text": (await call.run("caption", [picture], params))["text"]}
    params = {"prompt": asked.prompt, "continuations": [asked.continuation], "sampling": "exact"}
    (score,) = (await call.run("score", [picture], params))["scores"]
    return {
        "prompt": asked.prompt,
        "continuation": asked.continuation,
        "tokens": [asked.prompt, *score["tokens"]],
        "logprobs": [None, *score["logprobs"]],
    }


async def describe_video(call: ModelRequest) -> dict[str, Any]:
    message = await read_message(call, VideoMessage)
    given = {name: value for name, value in (message.parameters or {}).items() if value is not None}
    params = validated(VideoParameters, given, "parameters").model_dump()
    frames = evenly(message.images, min(VIDEO_FRAMES, len(message.images)))
    result = await call.run("caption", [Input(frames=[picture_address(frame) for frame in frames])], params)
    return {"generated_text": result["text"]}
