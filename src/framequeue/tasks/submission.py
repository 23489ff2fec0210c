"""Turns a checked request into the record that is queued."""

import hashlib
import json
from typing import NamedTuple

import orjson
from pydantic import BaseModel, JsonValue
from pydantic_core import to_json

from framequeue.jobs.errors import JobError
from framequeue.jobs.names import address_kind
from framequeue.jobs.request import Input, JobRequest
from framequeue.jobs.workers import queue_of
from framequeue.models import Params
from framequeue.store.records import NewJob, microseconds
from framequeue.store.sources import STORED, origin

MAX_RECORD_BYTES = 2**20


class Spec(BaseModel):
    """What a worker needs of a job."""

    inputs: list[Input]
    params: dict[str, JsonValue]


class StoredFile(NamedTuple):
    """A file that came with its job."""

    key: str
    digest: str
    name: str  # Or its media type: only a hint of what it will cost.

    @property
    def url(self) -> str:
        return STORED + self.key


def _cost(given: Input, params: Params, files: dict[str, StoredFile]) -> int:
    """About how many rows it puts through the model. A wrong guess only makes a claim larger or smaller."""
    if given.url is None:
        return len(given.frames or "1")
    name = files[given.url].name if given.url in files else given.url
    return params.frames if name.startswith("video/") or address_kind(name) == "video" else 1


def new_job(id: str, request: JobRequest, model: str, params: Params, files: list[StoredFile], once: str) -> NewJob:
    by_url = {file.url: file for file in files}
    spec = Spec(inputs=request.inputs, params=request.params).model_dump_json(exclude_none=True).encode()
    metadata = to_json(request.metadata, inf_nan_mode="null")
    if len(spec) + len(metadata) > MAX_RECORD_BYTES:
        raise JobError("too_large", f"a job's texts, addresses, params and metadata may take {MAX_RECORD_BYTES} bytes")
    return NewJob(
        id=id,
        task=request.task,
        model=queue_of(model, request.hardware),
        priority=request.priority,
        cost=params.batch_places(sum(_cost(given, params, by_url) for given in request.inputs)),
        ttl_microseconds=max(1, microseconds(request.ttl)) if request.ttl else 0,
        spec=spec,
        metadata=metadata,
        blobs=orjson.dumps([file.key for file in files]),
        once=once,
        digest=_digest(request, by_url) if once else "",
        webhook=request.webhook or "",
        origin=origin(url for given in request.inputs for url in given.urls),
    )


def _digest(request: JobRequest, files: dict[str, StoredFile]) -> str:
    """The same for the same request, whatever the order of its JSON keys or its form's boundary."""
    inputs = [
        [x.image_ids or x.text, x.url is None, [files[u].digest if u in files else u for u in x.urls]]
        for x in request.inputs
    ]
    # A field that is not used leaves the digest as it is, so that a retry is recognised across an upgrade.
    content = request.model_dump(exclude={"inputs", *(x for x in ("hardware", "webhook") if not getattr(request, x))})
    content["inputs"] = inputs
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
