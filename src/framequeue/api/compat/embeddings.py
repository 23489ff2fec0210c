"""The msgpack protocol of meme-search-engine's SigLIP server."""

import asyncio
from typing import Any

import numpy as np
from fastapi import Request
from pydantic import BaseModel

from framequeue.api.bodies import read_msgpack
from framequeue.api.compat.answering import MAX_BODY_BYTES, Asking
from framequeue.jobs.errors import JobError, validated
from framequeue.jobs.request import MAX_INPUTS, Input

ADVISED_BATCH = 128
# As that server does, so that new vectors match the indexes that its users have.
PARAMS: dict[str, Any] = {"resample": "bilinear", "keep_punctuation": True}


class Message(BaseModel):
    images: list[bytes] | None = None
    text: list[str] | str | None = None


async def _read_message(request: Request) -> tuple[list[bytes], list[str]]:
    message = validated(Message, await read_msgpack(request, MAX_BODY_BYTES))
    images, texts = (message.images or [], [message.text] if isinstance(message.text, str) else message.text or [])
    if (images and texts) or (message.images is None and message.text is None):
        raise JobError("invalid_request", "send either `images` or `text`")
    if len(images) + len(texts) > MAX_INPUTS:
        raise JobError("too_large", f"a request may have {MAX_INPUTS} items")
    return images, texts


async def _vectors(asking: Asking, images: list[bytes], texts: list[str]) -> Any:
    return (await asking.run("embed", [Input(text=text) for text in texts], PARAMS, images))["embeddings"]


async def embed(asking: Asking) -> list[bytes]:
    images, texts = await _read_message(asking.request)
    vectors = await _vectors(asking, images, texts) if images or texts else []
    return [np.asarray(vector, "<f2").tobytes() for vector in vectors]


async def config(asking: Asking) -> dict[str, Any]:
    model = asking.entry.name
    # Only a loaded model knows its sizes, and a job is what makes `serve` load one.
    while not (facts := [x.facts for x in await asking.service.workers() if x.model == model and x.facts]):
        await _vectors(asking, [], [""])
        await asyncio.sleep(0.1)
    sizes = {name: facts[0].get(name) for name in ("image_size", "embedding_size")}
    return {"model": model, "batch": ADVISED_BATCH} | sizes
