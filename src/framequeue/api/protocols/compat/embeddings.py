"""The msgpack protocol of meme-search-engine's SigLIP server."""

import asyncio
from typing import Any

import numpy as np
from fastapi import Request
from pydantic import BaseModel

from framequeue.api.parsing.bodies import read_msgpack
from framequeue.api.protocols.model_request import MAX_BODY_BYTES, ModelRequest
from framequeue.schema.errors import JobError, validated
from framequeue.schema.request import MAX_INPUTS, Input

ADVISED_BATCH = 128
# As that server does, so that new vectors match the indexes that its users have.
PARAMS: dict[str, Any] = {"resample": "bilinear", "keep_punctuation": True, "sampling": "exact"}


class EmbedMessage(BaseModel):
    images: list[bytes] | None = None
    text: list[str] | str | None = None


async def _read_message(request: Request) -> tuple[list[bytes], list[str]]:
    message = validated(EmbedMessage, await read_msgpack(request, MAX_BODY_BYTES))
    images, texts = (message.images or [], [message.text] if isinstance(message.text, str) else message.text or [])
    if (images and texts) or (message.images is None and message.text is None):
        raise JobError("invalid_request", "send either `images` or `text`")
    if len(images) + len(texts) > MAX_INPUTS:
        raise JobError("too_large", f"a request may have {MAX_INPUTS} items")
    return images, texts


async def _vectors(call: ModelRequest, images: list[bytes], texts: list[str]) -> Any:
    return (await call.run("embed", [Input(text=text) for text in texts], PARAMS, images))["embeddings"]


async def embed(call: ModelRequest) -> list[bytes]:
    images, texts = await _read_message(call.request)
    vectors = await _vectors(call, images, texts) if images or texts else []
    return [np.asarray(vector, "<f2").tobytes() for vector in vectors]


async def config(call: ModelRequest) -> dict[str, Any]:
    model = call.entry.name
    # Only a loaded model knows its sizes, and a job is what makes `serve` load one.
    while not (facts := [x.facts for x in await call.service.workers() if x.model == model and x.facts]):
        await _vectors(call, [], [""])
        await asyncio.sleep(0.1)
    sizes = {name: facts[0].get(name) for name in ("image_size", "embedding_size")}
    return {"model": model, "batch": ADVISED_BATCH} | sizes
