"""Moves finished jobs from Redis to packs in the store, and finds them there."""

from contextlib import suppress
from functools import lru_cache

import orjson

from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.state import archive, jobs
from framequeue.state.archive import Pack
from framequeue.state.connection import State
from framequeue.state.encoding import check_format
from framequeue.state.jobs import JobRecord, JobRecordPage, period_end
from framequeue.storage.blobs import Blobs

SPANS_A_PAGE = 16


def _file(name: str) -> str:
    return f"archive/{name}.json"


class Archive:
    def __init__(self, state: State, blobs: Blobs) -> None:
        self._state = state
        self._blobs = blobs
        self._read = lru_cache(2)(self._read_pack)  # A pack never changes.

    def make_room(self, budget: int) -> bool:
        """Moves the oldest finished jobs if they take more than the budget. Returns whether there were any."""
        if limit := self._state.memory().limit:
            budget = min(budget, limit // 4)  # Or a small Redis would stay full until their retention ends.
        packs = self._state.run(archive.over_budget(budget))
        for pack in packs:
            self._blobs.put(_file(name := new_id()), pack.model_dump_json().encode())
            if not self._state.run(archive.add(name, pack)):
                self._blobs.delete(_file(name))
        return bool(packs)

    def restore(self, name: str) -> None:
        if pack := self._pack(name):
            self._state.run(archive.restore(name, pack))
            with suppress(JobError):  # Then retention finds it unused.
                self._blobs.delete(_file(name))

    def restore_job(self, key: str, id: str) -> bool:
        """Brings back the pack that has a job. Returns False if the job is in neither a pack nor Redis."""
        if found := self._pack_with(id, self._state.run(jobs.find(key, id)).packs):
            self.restore(found[0])
        return bool(found or self._state.run(jobs.get(id)))

    def find(self, key: str, id: str) -> JobRecord | None:
        """One of a key's jobs, from Redis or from a pack."""
        record, packs = self._state.run(jobs.find(key, id))
        if found := self._pack_with(id, packs):
            check_format(f"the job {id}", (record := found[1].record(id)).v)
        elif packs:  # Its pack may have just been restored.
            record = self._state.run(jobs.find(key, id)).record
        return record

    def complete_page(
        self, recent: JobRecordPage, key: str, after: str, limit: int, filters: dict[str, str]
    ) -> JobRecordPage:
        """Adds the archived jobs that belong among a page of those in Redis."""
        older, older_end = self._between(key, after, recent.next, limit, filters)
        records, end = older | {record.id: record for record in recent.records}, max(recent.next, older_end)
        ids = sorted((id for id in records if id >= end), reverse=True)
        end = ids[limit - 1] if ids[limit:] else end
        return JobRecordPage(records=[records[id] for id in ids[:limit]], next=end, has_packs=True)

    def _between(
        self, key: str, after: str, down_to: str, limit: int, filters: dict[str, str]
    ) -> tuple[dict[str, JobRecord], str]:
        """Jobs between two ids, and the id from which on none is missing ("" if that is all of them)."""
        found: dict[str, JobRecord] = {}
        below, read = period_end(after) if after else None, 0
        while spans := self._state.run(archive.spans(key, below, down_to)):
            for last, first, name in spans:
                is_below = not after or last < after
                if is_below and (read == SPANS_A_PAGE or sum(id > last for id in found) > limit):
                    return found, f"{last}~"
                read += is_below
                if (not after or first < after) and (pack := self._pack(name)):
                    ids = (id for id in pack.jobs if first <= id <= last and (not after or id < after))
                    found |= {id: pack.record(id) for id in ids if pack.matches(id, filters)}
            below = " ".join(spans[-1])
        return found, ""

    def _pack_with(self, id: str, names: list[str]) -> tuple[str, Pack] | None:
        return next(((name, pack) for name in names if (pack := self._pack(name)) and id in pack.jobs), None)

    def _pack(self, name: str) -> Pack | None:
        """None if it has just been restored."""
        try:
            return self._read(name)
        except JobError:
            if self._state.run(archive.has_pack(name)):
                raise
            return None

    def _read_pack(self, name: str) -> Pack:
        document = orjson.loads(self._blobs.read(_file(name)))
        check_format(_file(name), document["v"])
        return Pack.model_validate(document)
