"""The batch records in Redis. `batches.lua` holds the key layout and every transition."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from framequeue.jobs.batch import Action, Batch, BatchRequest, BatchStatus, Event, Progress
from framequeue.jobs.errors import JobError
from framequeue.jobs.job import Failure
from framequeue.jobs.keys import OPERATOR
from framequeue.jobs.wording import without_secrets, without_secrets_in
from framequeue.store.outputs.manifest import Manifest, Recipe
from framequeue.store.records import (
    Record,
    Records,
    as_record,
    check_format,
    failure,
    for_key,
    key_reused,
    microseconds,
    moment,
)


class Plan(BaseModel):
    """A checked request, with its addresses in their one spelling."""

    request: BatchRequest
    recipe: Recipe
    owner: bool
    key: str = OPERATOR


class BatchRecord(NamedTuple):
    batch: Batch
    plan: Plan
    active: bool  # A dispatcher has it, or should.
    claimed: bool
    opened: bool  # It has begun on its output.
    superseded: bool  # It has been retried after another batch wrote to its output.
    resumed_from: Failure | None

    def came_before(self, other: Manifest) -> bool:
        """Whether another batch's manifest was written after this batch had the output."""
        is_newer = other.updated_at is not None and other.updated_at > self.batch.created_at
        return self.opened or (is_newer and any(event.type == "batch.resumed" for event in self.batch.events))


class Item(NamedTuple):
    id: str
    cost: int
    spec: bytes


class EndedItem(NamedTuple):
    """The fields of its job's record."""

    id: bytes
    status: bytes | None
    outcome: bytes | None
    pointer: bytes | None
    error: bytes | None
    timings: bytes | None
    started: bytes | None
    finished: bytes | None


class LeaseLost(Exception):
    """Another dispatcher has the batch, or Redis no longer knows it."""


def _failure(text: bytes | None) -> Failure | None:
    return Failure.model_validate_json(text) if text else None


def _new_call() -> str:
    """Names a call, so that the script knows it when it is sent again after a lost reply."""
    return secrets.token_hex(12)


def _busy(other: bytes) -> JobError:
    advice = "follow it with `framequeue status ID --watch`, or cancel it"
    return JobError("output_busy", f"the output is busy with {other.decode()}; {advice}")


def read_batch(id: str, record: Record, events: list[bytes]) -> tuple[Batch, Plan]:
    """The batch is as its key is shown it. Only the plan keeps the passwords and signatures of its addresses."""
    check_format(id, record["v"])
    plan = Plan.model_validate_json(record["plan"])
    happenings = (event.split(b":") for event in events)
    request, error = plan.request, _failure(record["error"])
    shown = {"source": without_secrets(request.source), "webhook": request.webhook and without_secrets(request.webhook)}
    batch = Batch(
        **dict(request) | shown | {"model": plan.recipe.model},
        **dict(Progress.model_validate_json(record.get("progress", b"{}"))),
        id=id,
        status=record["status"].decode(),
        error=error.model_copy(update={"message": without_secrets_in(error.message)}) if error else None,
        events=[Event(type=f"batch.{name.decode()}", timestamp=moment(stamp)) for name, stamp in happenings],
        created_at=moment(record["created"]),
        finished_at=moment(record["finished"]) if "finished" in record else None,
    )
    return batch, plan


@dataclass
class Lease:
    """A dispatcher's right to one batch."""

    id: str
    token: str
    records: Records
    length: int
    status: BatchStatus = "running"  # As of the last call.
    collected: int = 0  # How far its list of ended items has been received.

    def _tend(self, duty: str, *arguments: Any) -> Any:
        reply = self.records.run("tend_batch", self.id, self.token, duty, *arguments)
        if reply is None:
            raise LeaseLost
        if duty != "renew":  # That comes from another thread, and may be older news.
            self.status = reply[0].decode()
        return reply[1]

    def renew(self, progress: Progress) -> None:
        self._tend("renew", self.length, progress.model_dump_json(), int(progress.at_risk))

    def check(self) -> None:
        self._tend("check")

    def pause(self, cause: JobError) -> None:
        self._tend("pause", _new_call(), failure(cause))

    def mark(self, flag: Literal["opened", "superseded"]) -> None:
        self._tend("mark", flag)

    def feed(self, task: str, items: Sequence[Item]) -> bool:
        """Whether a worker needs waking."""
        return bool(self._tend("feed", task, *(value for item in items for value in item)))

    def collect(self, limit: int) -> list[EndedItem]:
        self.collected, items = self._tend("collect", self.collected, limit)
        return [EndedItem(*fields) for fields in items]

    def forget(self, ids: Sequence[str]) -> list[str]:
        """Removes items, and gives the keys of their stored results."""
        return [key.decode() for key in self._tend("forget", _new_call(), *ids)]

    def leftovers(self, limit: int) -> list[str]:
        return [id.decode() for id in self._tend("leftovers", limit)]

    def settle(self, ending: BatchStatus, error: JobError | None = None) -> None:
        self._tend("settle", ending, failure(error) if error else "")


class Batches:
    def __init__(self, records: Records, lease_seconds: float) -> None:
        self._records = records
        self._lease = microseconds(lease_seconds)

    def create(self, id: str, plan: Plan, digest: str, once: str | None) -> str:
        """Gives the id of the batch that stands for the request."""
        out = "" if plan.request.dry_run else plan.request.out
        once = for_key(plan.key, once or id)
        arguments = (id, plan.recipe.model, out, plan.model_dump_json(), digest, once, self._lease)
        verdict, found = self._records.run("create_batch", *arguments, plan.key, plan.request.webhook or "")
        if verdict == b"full":
            raise JobError("too_many_jobs", f"a key may have {found} batches running; wait for one to end")
        if verdict == b"busy":
            raise _busy(found)
        if verdict == b"reused":
            raise key_reused()
        return str(found.decode())

    def get(self, id: str) -> BatchRecord | None:
        if ":" in id:  # It would name one of a batch's other keys.
            return None
        fields, events, active = self._records.run("get_batch", id)
        if (record := as_record(fields)) is None:
            return None
        batch, plan = read_batch(id, record, events)
        flags = (bool(active), "token" in record, "opened" in record, "superseded" in record)
        return BatchRecord(batch, plan, *flags, _failure(record.get("resumed_from")))

    def knows(self, id: str) -> bool:
        return self.get(id) is not None

    def page(self, key: str, after: str, limit: int) -> list[BatchRecord]:
        """Newest first."""
        ids = self._records.run("list_batches", key, after, limit)
        return [record for id in ids if (record := self.get(id.decode()))]

    def steer(self, id: str, action: Action, once: str | None = None) -> None:
        """With the same `once` as before, it does nothing, whatever has become of the batch since."""
        if other := self._records.run("steer_batch", id, action, self._lease, once or _new_call()):
            raise _busy(other)

    def has_steered(self, id: str, action: Action, once: str | None) -> bool:
        return bool(once and self._records.run("has_steered", id, action, once))

    def claim(self) -> Lease | None:
        token = secrets.token_hex(8)
        id = self._records.run("claim_batch", token, self._lease)
        return Lease(id.decode(), token, self._records, self._lease) if id else None

    def orphan_all(self) -> None:
        self._records.run("orphan_batches")
