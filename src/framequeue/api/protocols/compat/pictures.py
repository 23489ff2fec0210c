"""The JSON protocol of a SEED-LLaMA server: text and pictures in, text and pictures out."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from framequeue.api.protocols.model_request import ModelRequest, picture_address, read_message
from framequeue.schema.request import MAX_IMAGE_IDS, MAX_INPUTS, Input

LEAST_TOP_P = 1e-9  # That server takes 0, and keeps the likeliest token.

Ids = Annotated[list[StrictInt], Field(min_length=1, max_length=MAX_IMAGE_IDS)]


class SeedMessage(BaseModel):
    text: str
    images: list[str | Ids] | None = Field(None, max_length=MAX_INPUTS)
    temperature: float = 0.7
    top_p: float = 0.5
    top_k: int = 50
    num_beams: int = 1
    max_new_tokens: int = 256
    force_boi: bool = False
    seed: int | None = None


async def converse(call: ModelRequest) -> dict[str, Any]:
    message = await read_message(call, SeedMessage)
    inputs = [Input(url=picture_address(x)) if isinstance(x, str) else Input(image_ids=x) for x in message.images or []]
    params = message.model_dump(exclude={"text", "images", "force_boi"})
    params.update(prompt=message.text, force_image=message.force_boi, top_p=message.top_p or LEAST_TOP_P)
    result = await call.run("generate", inputs, params | {"raw": True, "inline": True})
    return {
        "text": result["text"],
        "images": [(address or "").partition(",")[2] for address in result["images"]],
        "images_ids": result["input_image_ids"] + result["image_ids"],
        "error_msg": result["warnings"],
    }
