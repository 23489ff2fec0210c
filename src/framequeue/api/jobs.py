"""/v1/jobs"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from framequeue.api.events import Follower
from framequeue.api.forms import read_job_request
from framequeue.api.service import Served, no_such_job, service_for, unfinished
from framequeue.jobs.errors import JobError
from framequeue.jobs.job import Job, JobSummary, Status
from framequeue.jobs.request import JobRequest
from framequeue.tasks import views

LONGEST_WAIT_SECONDS = 600
JSON = "application/json"

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

WAIT = f"`wait=N` holds the reply until the job ends, for N seconds at most ({LONGEST_WAIT_SECONDS})."
ONCE = "The same request with the same key acts once in 24 hours."
LONGEST_KEY = 255

Prefer = Annotated[list[str] | None, Header(description=WAIT)]
IdempotencyKey = Annotated[str | None, Header(max_length=LONGEST_KEY, description=ONCE)]


class JobPage(BaseModel):
    jobs: list[JobSummary]
    next: str | None = Field(description="Pass it as `after` for the next page. Only null means the end.")


def _wait_seconds(prefer: list[str] | None) -> float:
    """A bare `wait`, as Replicate's clients send it, is a minute."""
    found = re.search(r'(?i)(?:^|[,;])\s*wait\b(?:\s*=\s*"?(\d+(?:\.\d+)?))?', ",".join(prefer or ()))
    return min(float(found[1] or 60), LONGEST_WAIT_SECONDS) if found else 0


def _what_submit_takes() -> dict[str, Any]:
    """The route reads its own headers and body, so that uploads stream."""
    schema = JobRequest.model_json_schema()
    schema["properties"]["inputs"]["items"] = schema.pop("$defs")["Input"]
    for name in ("params", "metadata"):
        schema["properties"][name]["additionalProperties"] = True
    texts = {"type": "array", "items": {"type": "string"}}
    form = {name: field for name, field in schema["properties"].items() if name != "inputs"} | {
        "file": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "url": texts,
        "text": texts,
    }
    content = {
        JSON: {"schema": schema},
        "multipart/form-data": {"schema": {"type": "object", "required": ["task"], "properties": form}},
    }
    headers = [
        {"name": "prefer", "description": WAIT, "schema": texts},
        {"name": "idempotency-key", "description": ONCE, "schema": {"type": "string", "maxLength": LONGEST_KEY}},
    ]
    return {
        "parameters": [header | {"in": "header", "required": False} for header in headers],
        "requestBody": {"required": True, "content": content},
    }


@router.post(
    "",
    status_code=202,
    response_model=Job,
    responses={200: {"model": Job, "description": "The job has ended"}},
    openapi_extra=_what_submit_takes(),
)
async def submit_job(request: Request) -> Response:
    service, once = await service_for(request), request.headers.get("idempotency-key")
    if once and len(once) > LONGEST_KEY:
        raise JobError("invalid_request", f"idempotency-key: it may have {LONGEST_KEY} characters")
    async with service.intake(once) as intake:
        id, record = await service.accept(await read_job_request(request, intake), intake)
    wait = _wait_seconds(request.headers.getlist("prefer"))
    if wait or record is None:
        record = await service.record(id, wait)
    status = 200 if wait and not unfinished(record) else 202
    return Response(await service.view(id, record), status, {"Location": f"/v1/jobs/{id}"}, JSON)


@router.get("", response_model=JobPage)
async def list_jobs(
    service: Served,
    status: Status | None = None,
    model: str = "",
    task: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    after: str = "",
) -> Response:
    """Newest first, without results."""
    wanted = (service.key.name, after, limit, status or "", model, task)
    records, cursor = await asyncio.to_thread(service.queue.jobs.page, *wanted)
    workers = await service.workers()
    jobs = [views.summary(id, record, workers) for id, record in records.items()]
    return Response(views.encode({"jobs": jobs, "next": cursor or None}), media_type=JSON)


@router.get("/{id}", response_model=Job)
async def get_job(id: str, service: Served, prefer: Prefer = None) -> Response:
    record = await service.record(id, _wait_seconds(prefer))
    return Response(await service.view(id, record), media_type=JSON)


async def _follower(id: str, service: Served) -> Follower:
    await service.record(id)  # An unknown job must be a 404, before the stream begins.
    return Follower(service, id)


@router.get("/{id}/events", response_class=EventSourceResponse)
async def follow_job(follower: Annotated[Follower, Depends(_follower)]) -> AsyncIterator[ServerSentEvent]:
    """`status` events hold the job, and `text` events its text as it is generated. The stream ends with the job."""
    async with aclosing(follower.events()) as events:
        async for event in events:
            yield event


@router.post("/{id}/cancel", response_model=Job)
async def cancel_job(id: str, service: Served) -> Response:
    """A job that has already ended stays as it is; its `status` says so."""
    record = await asyncio.to_thread(service.queue.jobs.cancel, service.key.name, id)
    if record is None:
        raise no_such_job(id)
    return Response(await service.view(id, record), media_type=JSON)


@router.delete("/{id}", status_code=204)
async def delete_job(id: str, service: Served) -> None:
    """Removes the job, its result and the files that came with it. An unfinished job is stopped."""
    if not await asyncio.to_thread(service.queue.jobs.delete, service.key.name, id):
        raise no_such_job(id)
