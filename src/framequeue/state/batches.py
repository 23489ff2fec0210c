"""Batch records, and the lease under which one dispatcher runs a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel, Json

from framequeue.schema.addresses import without_secrets, without_secrets_in
from framequeue.schema.batch import Action, Batch, BatchRequest, BatchStatus, Event, Progress
from framequeue.schema.errors import JobError
from framequeue.schema.job import Failure, Status
from framequeue.schema.keys import OPERATOR
from framequeue.schema.recipe import Recipe
from framequeue.schema.workers import queue_of
from framequeue.state.connection import State
from framequeue.state.encoding import as_datetime, check_format, encode_failure, for_key, new_token
from framequeue.state.errors import key_reused
from framequeue.state.script import Operation, as_is, each, optional


class Plan(BaseModel):
    """A checked request, with its addresses in their one spelling."""

    request: BatchRequest
    recipe: Recipe
    owner: bool
    key: str = OPERATOR


class BatchRecord(NamedTuple):
    batch: Batch  # As its key is shown it. Only the plan keeps the passwords and signatures of its addresses.
    plan: Plan
    active: bool  # A dispatcher has it, or should.
    claimed: bool
    opened: bool  # It has begun on its output, so an `overwrite` has been done.
    superseded: bool  # It has been retried after another batch wrote to its output, so it deletes nothing.
    resumed_from: Failure | None

    def came_before(self, written_at: datetime | None) -> bool:
        """Whether this batch had the output before another batch that last wrote to it at that time."""
        is_newer = written_at is not None and written_at > self.batch.created_at
        return self.opened or (is_newer and any(event.type == "batch.resumed" for event in self.batch.events))


class NewItem(NamedTuple):
    """The job for one input of a batch."""

    id: str
    cost: int
    spec: bytes


class EndedItem(BaseModel):
    """An item that has ended. The fields are those of `JobRecord`."""

    id: str
    status: Status | None = None
    outcome: bytes = b""
    pointer: str | None = None
    error: Json[Failure] | None = None
    timings: Json[dict[str, float]] = {}
    started: float = 0
    finished: float = 0


class LeaseLost(Exception):
    """Another dispatcher has the batch, or Redis no longer knows it."""


def _failure(text: str | None) -> Failure | None:
    return Failure.model_validate_json(text) if text else None


def _busy(other: str) -> JobError:
    advice = "follow it with `framequeue status ID --watch`, or cancel it"
    return JobError("output_busy", f"the output is busy with {other}; {advice}")


def _read(fields: dict[str, Any]) -> BatchRecord:
    check_format(fields["id"], int(fields["v"]))
    plan = Plan.model_validate_json(fields["plan"])
    events = (event.split(":") for event in fields["events"])
    request, error = plan.request, _failure(fields["error"])
    shown = {"source": without_secrets(request.source), "webhook": request.webhook and without_secrets(request.webhook)}
    batch = Batch(
        **dict(request) | shown | {"model": plan.recipe.model},
        **dict(Progress.model_validate_json(fields.get("progress", "{}"))),
        id=fields["id"],
        status=fields["status"],
        error=error.model_copy(update={"message": without_secrets_in(error.message)}) if error else None,
        events=[Event(type=f"batch.{name}", timestamp=as_datetime(float(stamp))) for name, stamp in events],
        created_at=as_datetime(float(fields["created"])),
        finished_at=as_datetime(float(fields["finished"])) if "finished" in fields else None,
    )
    active, claimed, opened, superseded = (bool(fields.get(x)) for x in ("active", "token", "opened", "superseded"))
    return BatchRecord(batch, plan, active, claimed, opened, superseded, _failure(fields.get("resumed_from")))


def read_snapshot(id: str, snapshot: str) -> Batch:
    """From the copy that a webhook's delivery keeps."""
    flat, events = orjson.loads(snapshot)
    return _read(dict(zip(flat[::2], flat[1::2], strict=True)) | {"id": id, "events": events}).batch


def create(id: str, plan: Plan, digest: str, idempotency_key: str | None) -> Operation[str]:
    """Returns the id of the batch that stands for the request."""

    def read(reply: dict[str, Any]) -> str:
        match reply:
            case {"refusal": "too_many_batches", "limit": limit}:
                raise JobError("too_many_jobs", f"a key may have {limit} batches running; wait for one to end")
            case {"refusal": "output_busy", "other": other}:
                raise _busy(other)
            case {"refusal": "key_reused"}:
                raise key_reused()
        return str(reply["id"])

    request, name = plan.request, for_key(plan.key, idempotency_key or id)
    fields = {"key": plan.key, "model": plan.recipe.model, "plan": plan.model_dump_json(), "digest": digest}
    fields |= {"out": "" if request.dry_run else request.out, "webhook": request.webhook or ""}
    fields |= {"queue": queue_of(plan.recipe.model, request.hardware)}
    return Operation("batches.create_batch", read, id=id, idempotency_key=name, **fields)


def get(id: str) -> Operation[BatchRecord | None]:
    return Operation("batches.get_batch", optional(_read), id=id)


def page(key: str, after: str, limit: int) -> Operation[list[BatchRecord]]:
    """Newest first."""
    return Operation("batches.list_batches", each(_read), key=key, after=after, limit=limit)


def steer(id: str, action: Action, idempotency_key: str | None = None) -> Operation[None]:
    """With the same key as before it does nothing, whatever has become of the batch since."""

    def read(other: str | None) -> None:
        if other:
            raise _busy(other)

    call = id + action + (idempotency_key or new_token())
    return Operation("batches.steer_batch", read, id=id, action=action, call=call)


def has_steered(id: str, action: Action, idempotency_key: str | None) -> Operation[bool]:
    return Operation("batches.has_steered", bool, call=id + action + (idempotency_key or ""))


def end_all_leases() -> Operation[None]:
    """For a `serve` that knows its last dispatcher to be dead."""
    return Operation("batches.end_batch_leases", as_is)


@dataclass
class Lease:
    """A dispatcher's right to one batch. Each method raises `LeaseLost` once another has it."""

    state: State
    id: str
    token: str
    status: BatchStatus = "running"  # As of the last call.
    received: int = 0  # How many of its ended items have been collected.
    exchanges: int = 0  # How often it has fed or collected items.

    @classmethod
    def claim(cls, state: State) -> "Lease | None":
        """Takes a batch that has no living dispatcher, if there is one."""
        token = new_token()
        id = state.run(Operation("batches.claim_batch", as_is, token=token))
        return cls(state, id, token) if id else None

    def _run(self, name: str, **arguments: Any) -> Any:
        arguments |= {"id": self.id, "token": self.token, "exchanges": self.exchanges}
        reply = self.state.run(Operation(f"batches.{name}", as_is, **arguments))
        if not reply:
            raise LeaseLost
        if name != "renew_batch":  # That comes from another thread, and may be older news.
            self.status, self.exchanges = reply["status"], reply["exchanges"]
        return reply.get("answer")

    def renew(self, progress: Progress) -> None:
        self._run("renew_batch", progress=progress.model_dump_json(), at_risk=progress.at_risk)

    def check(self) -> None:
        self._run("check_batch")

    def pause(self, cause: JobError) -> None:
        self._run("pause_batch", call=new_token(), cause=encode_failure(cause))

    def mark(self, flag: Literal["opened", "superseded"]) -> None:
        self._run("mark_batch", flag=flag)

    def feed(self, task: str, items: Sequence[NewItem]) -> list[str]:
        """Queues the items. Returns the queues that need a wake-up."""
        return list(self._run("feed_items", task=task, items=[item._asdict() for item in items]))

    def collect(self, limit: int) -> list[EndedItem]:
        reply = self._run("collect_items", received=self.received, limit=limit)
        self.received = reply["received"]
        return [*map(EndedItem.model_validate, reply["items"])]

    def forget(self, items: Sequence[str]) -> list[str]:
        """Removes items. Returns the keys of their stored results."""
        return list(self._run("forget_items", call=new_token(), items=items))

    def remaining_items(self, limit: int) -> list[str]:
        return list(self._run("remaining_items", limit=limit))

    def release(self, ending: BatchStatus, error: JobError | None = None) -> None:
        """With the ending `running`, another dispatcher takes the batch."""
        self._run("release_batch", ending=ending, error=encode_failure(error) if error else "")
