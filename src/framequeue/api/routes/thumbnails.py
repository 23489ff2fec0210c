"""What a job was asked, and thumbnails of inputs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from framequeue.api.service import Served, Service
from framequeue.inputs.sources import as_owner
from framequeue.schema.errors import JobError
from framequeue.schema.request import Spec
from framequeue.state import thumbnails
from framequeue.state.thumbnails import ThumbnailTask

JPEG = "image/jpeg"
SIZE, SMALLEST, LARGEST = 320, 16, 1024
GIVES_JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {JPEG: {}}}}}

router = APIRouter(prefix="/v1", tags=["jobs"])


class ThumbnailRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    url: str = Field(max_length=4096, description="An address that a job could take, or a search's `uri`.")
    start: float | None = Field(None, ge=0, description="Of a video, it is the frame midway from here to `end`.")
    end: float | None = Field(None, gt=0)
    size: int = Field(SIZE, ge=SMALLEST, le=LARGEST, description="Its longer side, at most.")


async def _spec(service: Service, id: str) -> Spec:
    return Spec.model_validate_json((await service.record(id)).spec)


async def _thumbnail(service: Service, task: ThumbnailTask) -> Response:
    # Only so many tasks may wait, and a flood of them would push out other keys'.
    async with service.turn("thumbnail"):
        return Response(await thumbnails.ask(service.queue.state, service.subscriber, task), media_type=JPEG)


@router.get("/jobs/{id}/request", response_model_exclude_none=True)
async def get_job_request(id: str, service: Served) -> Spec:
    """The job's inputs and parameters. A file that came with it has a `stored:` address."""
    return await _spec(service, id)


@router.get("/jobs/{id}/thumbnail", **GIVES_JPEG)
async def get_job_thumbnail(
    id: str,
    service: Served,
    input: Annotated[int, Query(ge=0)] = 0,
    size: Annotated[int, Query(ge=SMALLEST, le=LARGEST)] = SIZE,
) -> Response:
    """One of the job's inputs, upright and small, as its address has it now."""
    inputs = (await _spec(service, id)).inputs
    if input >= len(inputs) or not (urls := inputs[input].urls):
        raise JobError("not_found", f"job {id} has no picture or video as input {input}")
    return await _thumbnail(service, ThumbnailTask(url=urls[len(urls) // 2], size=size))


# Not a GET, with which any web page could make a service that has no key read an address.
@router.post("/thumbnails", **GIVES_JPEG)
async def make_thumbnail(asked: ThumbnailRequest, service: Served) -> Response:
    """The picture at an address, or a frame of the video there, upright and small."""
    start = asked.start or 0
    if asked.end is not None and asked.end <= start:
        raise JobError("invalid_request", f"end ({asked.end:g}) must be after start ({start:g})")
    await service.check(asked.url, owner=service.is_owner)
    task = ThumbnailTask(url=as_owner(asked.url, service.is_owner), size=asked.size, start=start, end=asked.end)
    return await _thumbnail(service, task)
