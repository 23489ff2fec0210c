"""/v1/jobs"""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from framequeue.api.event_stream import EventStream
from framequeue.api.parsing.forms import read_job_request
from framequeue.api.service import Served, service_for
from framequeue.api.thread_pools import in_store_thread
from framequeue.schema.errors import JobError
from framequeue.schema.job import Job, JobSummary, Status
from framequeue.schema.request import JobRequest
from framequeue.state import jobs
from framequeue.tasks import job_json

LONGEST_WAIT_SECONDS = 600
JSON, PNG = "application/json", "image/png"

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

WAIT = f"`wait=N` holds the reply until the job ends, for N seconds at most ({LONGEST_WAIT_SECONDS})."
IDEMPOTENCY = "The same request with the same key acts once in 24 hours."
LONGEST_KEY = 255

Prefer = Annotated[list[str] | None, Header(description=WAIT)]
IdempotencyKey = Annotated[str | None, Header(max_length=LONGEST_KEY, description=IDEMPOTENCY)]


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
        {"name": "idempotency-key", "description": IDEMPOTENCY, "schema": {"type": "string", "maxLength": LONGEST_KEY}},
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
    service, idempotency_key = await service_for(request), request.headers.get("idempotency-key")
    if idempotency_key and len(idempotency_key) > LONGEST_KEY:
        raise JobError("invalid_request", f"idempotency-key: it may have {LONGEST_KEY} characters")
    async with service.incoming_files(idempotency_key) as incoming:
        id, record = await service.accept(await read_job_request(request, incoming), incoming)
    wait = _wait_seconds(request.headers.getlist("prefer"))
    if wait or record is None:
        record = await service.record(id, wait)
    status = 200 if wait and not record.is_unfinished else 202
    return Response(await service.view(record), status, {"Location": f"/v1/jobs/{id}"}, JSON)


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
    filters = {name: value for name, value in (("status", status), ("model", model), ("task", task)) if value}
    page = await service.run(jobs.page(service.key.name, after, limit, filters))
    if page.has_packs:
        page = await in_store_thread(service.queue.archive.complete_page, page, service.key.name, after, limit, filters)
    workers = await service.workers()
    summaries = [job_json.summary(record, workers) for record in page.records]
    return Response(job_json.encode({"jobs": summaries, "next": page.next or None}), media_type=JSON)


@router.get("/{id}", response_model=Job)
async def get_job(id: str, service: Served, prefer: Prefer = None) -> Response:
    record = await service.record(id, _wait_seconds(prefer))
    return Response(await service.view(record), media_type=JSON)


async def _follower(id: str, service: Served) -> EventStream:
    await service.record(id)  # An unknown job must be a 404, before the stream begins.
    return EventStream(service, id)


@router.get("/{id}/events", response_class=EventSourceResponse)
async def follow_job(follower: Annotated[EventStream, Depends(_follower)]) -> AsyncIterator[ServerSentEvent]:
    """`status` events hold the job, and `text` events its text as it is generated. The stream ends with the job."""
    async with aclosing(follower.events()) as events:
        async for event in events:
            yield event


@router.post("/{id}/cancel", response_model=Job)
async def cancel_job(id: str, service: Served) -> Response:
    """A job that has already ended stays as it is; its `status` says so."""
    if (record := await service.record(id)).is_unfinished:
        canceled = await service.run(jobs.cancel(id))
        record = canceled or record
    return Response(await service.view(record), media_type=JSON)


@router.delete("/{id}", status_code=204)
async def delete_job(id: str, service: Served) -> None:
    """Removes the job, its result and the files that came with it. An unfinished job is stopped."""
    await service.delete((await service.record(id)).id)


@router.get("/{id}/files/{name}", response_class=Response, responses={200: {"content": {PNG: {}}}})
async def get_job_file(id: str, name: str, service: Served) -> Response:
    """A picture whose address is in the job's result. That address is also good as another job's input."""
    return Response(await service.picture(id, name), media_type=PNG)
