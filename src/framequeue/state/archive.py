"""Packs of finished jobs, and their index in Redis. `tasks/archive.py` moves them to and from the store."""

from itertools import groupby
from typing import Any, NamedTuple

from pydantic import BaseModel

from framequeue.schema.keys import OPERATOR
from framequeue.state.encoding import FORMAT, new_token
from framequeue.state.jobs import JobRecord, period_end
from framequeue.state.script import Operation, as_is

PACK_BYTES, PACK_JOBS = 4 * 2**20, 2000


class PackSpan(NamedTuple):
    """An entry of the index: the pack has some of a key's ids from `first` to `last`."""

    last: str
    first: str
    pack: str


class Pack(BaseModel):
    """Its JSON is the pack's file."""

    v: int = FORMAT
    key: str
    jobs: dict[str, dict[str, str]] = {}  # By id, each record exactly as Redis had it.
    retained_since: dict[str, int] = {}

    def record(self, id: str) -> JobRecord:
        return JobRecord.model_validate(self.jobs[id] | {"id": id})

    def matches(self, id: str, filters: dict[str, str]) -> bool:
        return filters.items() <= self.jobs[id].items()

    def spans(self, name: str) -> list[str]:
        periods = (list(ids) for _, ids in groupby(sorted(self.jobs), period_end))
        return [" ".join(PackSpan(ids[-1], ids[0], name)) for ids in periods]


def over_budget(budget: int) -> Operation[list[Pack]]:
    """The oldest finished jobs, a pack for each key, if finished jobs take more than `budget` bytes."""

    def read(oldest: list[dict[str, Any]]) -> list[Pack]:
        packs: dict[str, Pack] = {}
        for job in oldest:
            key = job["fields"].get("key", OPERATOR)
            pack = packs.get(key) or packs.setdefault(key, Pack(key=key))
            pack.jobs[job["id"]], pack.retained_since[job["id"]] = job["fields"], job["since"]
        return list(packs.values())

    return Operation("archive.jobs_over_budget", read, budget=budget, max_bytes=PACK_BYTES, max_jobs=PACK_JOBS)


def add(name: str, pack: Pack) -> Operation[bool]:
    """Drops the records of a pack that is now in the store. Returns False if one of them has gone meanwhile."""
    arguments = {"call": new_token(), "name": name, "key": pack.key, "ids": list(pack.jobs), "spans": pack.spans(name)}
    return Operation(
        "archive.add_pack", lambda reply: reply["added"], **arguments, since=max(pack.retained_since.values())
    )


def restore(name: str, pack: Pack) -> Operation[None]:
    """Brings a pack's jobs back, so that they can be deleted like any other."""
    return Operation("archive.restore_pack", as_is, **dict(pack), name=name, spans=pack.spans(name))


def has_pack(name: str) -> Operation[bool]:
    return Operation("archive.has_pack", bool, name=name)


def spans(key: str, below: str | None, down_to: str) -> Operation[list[PackSpan]]:
    """Some of a key's spans, by their last ids and newest first."""
    arguments = {"key": key, "below": below, "down_to": down_to, "limit": 64}
    return Operation("archive.list_spans", lambda found: [PackSpan(*text.split()) for text in found], **arguments)
