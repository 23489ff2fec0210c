"""The msgpack protocol of meme-search-engine's SigLIP server."""

import asyncio
from typing import Any

import msgpack
import numpy as np
import orjson
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from framequeue.api.intake import read_body
from framequeue.api.service import Served, Service, unfinished
from framequeue.jobs.errors import JobError, PassingError, explain
from framequeue.jobs.request import MAX_INPUTS, Input, JobRequest

MAX_BODY_BYTES = 256 * 2**20
ADVISED_BATCH = 128
LONGEST_QUEUE_SECONDS = 1800
# As that server does, so that new vectors match the indexes that its users have.
PARAMS: dict[str, Any] = {"resample": "bilinear", "keep_punctuation": True}

router = APIRouter(prefix="/compat", tags=["compat"])


class Message(BaseModel):
    images: list[bytes] | None = None
    text: list[str] | str | None = None


def _packed(value: Any) -> Response:
    return Response(msgpack.packb(value), media_type="application/msgpack")


async def _read_message(request: Request) -> tuple[list[bytes], list[str]]:
    try:
        message = Message.model_validate(msgpack.unpackb(await read_body(request, MAX_BODY_BYTES)))
    except ValidationError as error:
        raise JobError("invalid_request", explain(error)) from error
    except (ValueError, msgpack.UnpackException) as error:
        raise JobError("malformed_request", f"the body is not msgpack: {error!r}") from error
    images, texts = (message.images or [], [message.text] if isinstance(message.text, str) else message.text or [])
    if (images and texts) or (message.images is None and message.text is None):
        raise JobError("invalid_request", "send either `images` or `text`")
    if len(images) + len(texts) > MAX_INPUTS:
        raise JobError("too_large", f"a request may have {MAX_INPUTS} items")
    return images, texts


async def _embed(request: Request, service: Service, model: str, images: list[bytes], texts: list[str]) -> Any:
    """Submits an ordinary job, waits for it, and deletes it. Empties `images`, to free their memory meanwhile."""
    async with service.intake() as intake:
        inputs = [Input(text=text) for text in texts]
        while images:
            inputs.append(Input(url=await intake.add(images.pop(0))))
        job = JobRequest(task="embed", model=model, inputs=inputs, params=PARAMS, ttl=LONGEST_QUEUE_SECONDS)
        id = await service.submit(job, intake)
    try:
        while unfinished(record := await service.record(id, wait=2)):
            if service.waiters.closing or await request.is_disconnected():
                raise PassingError("interrupted", "the request was interrupted; send it again")
        if record["status"] != b"succeeded":
            raise JobError(**orjson.loads(record.get("error", b'{"code":"canceled","message":"canceled"}')))
        return orjson.loads(await service.outcome(record))["result"]["embeddings"]
    finally:
        await asyncio.to_thread(service.queue.delete, id)


def _known(service: Service, model: str) -> str:
    try:
        return service.router.entry(model).name
    except JobError as error:
        raise JobError("not_found", error.message) from error


@router.post("/{model}/", response_class=Response)
@router.post("/{model}", include_in_schema=False)
async def embed(model: str, request: Request, service: Served) -> Response:
    """msgpack `{"images": [bytes]}` or `{"text": [str]}` gives an array of little-endian float16 vectors."""
    _known(service, model)
    images, texts = await _read_message(request)
    vectors = await _embed(request, service, model, images, texts) if images or texts else []
    return _packed([np.asarray(vector, "<f2").tobytes() for vector in vectors])


# Clients append "config" or "/config" to a base with or without its last slash, and follow no redirect.
@router.get("/{model}/config", response_class=Response)
@router.get("/{model}//config", include_in_schema=False)
@router.get("/{model}config", include_in_schema=False)
async def config(model: str, request: Request, service: Served) -> Response:
    """msgpack `{"model", "batch", "image_size", "embedding_size"}`."""
    _known(service, model)
    # Only a loaded model knows its sizes, and a job is what makes `serve` load one.
    while not (facts := [x.facts for x in await service.workers() if x.model == model and x.facts]):
        await _embed(request, service, model, [], [""])
        await asyncio.sleep(0.1)
    sizes = {name: facts[0].get(name) for name in ("image_size", "embedding_size")}
    return _packed({"model": model, "batch": ADVISED_BATCH} | sizes)


@router.get("/{model}/", status_code=204)
@router.get("/{model}", status_code=204, include_in_schema=False)
async def ping(model: str, service: Served) -> None:
    _known(service, model)
