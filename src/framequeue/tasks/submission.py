"""Turns a checked request into the record that is queued."""

import hashlib
import json
from typing import NamedTuple

import orjson
from pydantic_core import to_json

from framequeue.inputs.sources import STORED, origin
from framequeue.models import Params
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind
from framequeue.schema.request import Input, JobRequest, Spec
from framequeue.schema.workers import queue_of
from framequeue.state.encoding import microseconds
from framequeue.state.jobs import NewJob

MAX_RECORD_BYTES = 2**20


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


def new_job(
    id: str, request: JobRequest, model: str, params: Params, files: list[StoredFile], idempotency_key: str
) -> NewJob:
    by_url = {file.url: file for file in files}
    spec = Spec(inputs=request.inputs, params=request.params).model_dump_json(exclude_none=True).encode()
    metadata = to_json(request.metadata, inf_nan_mode="null")
    if len(spec) + len(metadata) > MAX_RECORD_BYTES:
        raise JobError("too_large", f"a job's texts, addresses, params and metadata may take {MAX_RECORD_BYTES} bytes")
    return NewJob(
        id=id,
        task=request.task,
        queue=queue_of(model, request.hardware),
        priority=request.priority,
        cost=params.batch_places(sum(_cost(given, params, by_url) for given in request.inputs)),
        ttl_microseconds=max(1, microseconds(request.ttl)) if request.ttl else 0,
        spec=spec,
        metadata=metadata,
        blobs=orjson.dumps([file.key for file in files]),
        idempotency_key=idempotency_key,
        digest=_digest(request, by_url) if idempotency_key else "",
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
