"""Job records as the JSON that clients and webhooks get."""

from typing import Any

import orjson

from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.job import Failure
from framequeue.schema.workers import WorkerInfo, why_waiting
from framequeue.state.encoding import as_datetime
from framequeue.state.jobs import JobRecord


def _shown(failure: Failure) -> dict[str, str]:
    """A model or a library may have quoted an address whole."""
    return {"code": failure.code, "message": without_secrets_in(failure.message)}


def _why_waiting(record: JobRecord, workers: list[WorkerInfo]) -> str:
    if record.setback:
        return f"it will be tried again after a fault: {_shown(record.setback)['message']}"
    hardware = record.queue.partition("@")[2]
    return why_waiting(record.model, workers, hardware or None) or f"it is in the queue of {record.model}"


def summary(record: JobRecord, workers: list[WorkerInfo]) -> dict[str, Any]:
    """The fields of `JobSummary`."""
    ends = {"queue": record.started, "total": record.finished}
    return {
        "id": record.id,
        "task": record.task,
        "model": record.model,
        "status": record.status,
        "priority": record.priority,
        "waiting": _why_waiting(record, workers) if record.status == "queued" else None,
        "error": record.error and _shown(record.error),
        "metadata": orjson.Fragment(record.metadata),
        "attempts": record.attempts,
        "timings": record.timings | {stage: (end - record.created) / 1e6 for stage, end in ends.items() if end},
        "created_at": as_datetime(record.created),
        "finished_at": record.finished and as_datetime(record.finished),
    }


def encode(view: Any) -> bytes:
    return orjson.dumps(view, option=orjson.OPT_UTC_Z)


def whole(record: JobRecord, workers: list[WorkerInfo], outcome: bytes) -> bytes:
    """The JSON of `Job`. The outcome, which may be megabytes, is spliced in as it is."""
    return encode(summary(record, workers))[:-1] + b"," + outcome[1:]
