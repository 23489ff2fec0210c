"""Job records as clients see them."""

from typing import Any

import orjson

from framequeue.jobs.wording import without_secrets_in
from framequeue.jobs.workers import WorkerInfo, why_waiting
from framequeue.store.records import Record, moment

NO_OUTCOME = b'{"result":null,"media":[]}'


def _fault(stored: bytes) -> dict[str, str]:
    """A model or a library may have quoted an address whole."""
    fault: dict[str, str] = orjson.loads(stored)
    return fault | {"message": without_secrets_in(fault["message"])}


def _why_waiting(record: Record, workers: list[WorkerInfo]) -> str:
    model = record["model"].decode()
    if "setback" in record:
        return f"it will be tried again after a fault: {_fault(record['setback'])['message']}"
    hardware = record.get("queue", b"").decode().partition("@")[2]
    return why_waiting(model, workers, hardware or None) or f"it is in the queue of {model}"


def summary(id: str, record: Record, workers: list[WorkerInfo]) -> dict[str, Any]:
    """The fields of `JobSummary`. Stored JSON passes through unparsed."""
    timings = orjson.loads(record.get("timings", b"{}"))
    for stage, until in (("queue", "started"), ("total", "finished")):
        if until in record:
            timings[stage] = (int(record[until]) - int(record["created"])) / 1e6
    return {
        "id": id,
        **{name: record[name].decode() for name in ("task", "model", "status", "priority")},
        "waiting": _why_waiting(record, workers) if record["status"] == b"queued" else None,
        "error": _fault(record["error"]) if "error" in record else None,
        "metadata": orjson.Fragment(record["metadata"]),
        "attempts": int(record["attempts"]),
        "timings": timings,
        "created_at": moment(record["created"]),
        "finished_at": moment(record["finished"]) if "finished" in record else None,
    }


def encode(view: Any) -> bytes:
    return orjson.dumps(view, option=orjson.OPT_UTC_Z)


def whole(id: str, record: Record, workers: list[WorkerInfo], outcome: bytes) -> bytes:
    """The JSON of `Job`. The outcome, which may be megabytes, is spliced in as it is."""
    return encode(summary(id, record, workers))[:-1] + b"," + outcome[1:]
