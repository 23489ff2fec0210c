"""Finished jobs that have moved from Redis to the store, many to a file. Redis keeps only which ids a pack may have."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import orjson

from framequeue.jobs.errors import JobError
from framequeue.jobs.job import new_id
from framequeue.store.blobs import Blobs
from framequeue.store.records import FORMAT, Record, Records, as_record, check_format, key_of, names

PACK_BYTES, PACK_JOBS = 4 * 2**20, 2000
# Ids that share this many digits were made in the same 17 seconds. No span goes beyond them,
# so a job that ends a day late does not make every look-up in that day read its pack.
PERIOD_DIGITS = 8
SPANS_A_PAGE = 16


class Pack(NamedTuple):
    key: str
    jobs: dict[str, Record]
    retained_since: dict[str, int]

    def encode(self) -> bytes:
        return orjson.dumps({"v": FORMAT, **self._asdict()}, default=bytes.decode)

    def spans(self, name: str) -> bytes:
        periods = (list(ids) for _, ids in groupby(sorted(self.jobs), lambda id: id[:PERIOD_DIGITS]))
        return orjson.dumps([f"{ids[-1]} {ids[0]} {name}" for ids in periods])


def _file(name: str) -> str:
    return f"archive/{name}.json"


def _end_of_period(id: str) -> str:
    return f"({id[:PERIOD_DIGITS]}~"


class Archive:
    def __init__(self, records: Records, blobs: Blobs) -> None:
        self._records = records
        self._blobs = blobs
        self._read = lru_cache(2)(self._read_pack)  # A pack never changes.

    def make_room(self, budget: int) -> bool:
        """Moves the oldest finished jobs if they take more than the budget. Gives whether there were any."""
        if most := self._records.redis.info("memory").get("maxmemory"):
            budget = min(budget, most // 4)  # Or a small Redis would stay full until their retention ends.
        oldest = self._records.run("over_budget", budget, PACK_BYTES, PACK_JOBS)
        by_key: defaultdict[str, list[tuple[str, int, Record]]] = defaultdict(list)
        for id, since, fields in oldest:
            record = as_record(fields) or {}
            by_key[key_of(record)].append((id.decode(), int(float(since)), record))
        for key, jobs in by_key.items():
            name, pack = new_id(), Pack(key, {id: x for id, _, x in jobs}, {id: since for id, since, _ in jobs})
            self._blobs.put(_file(name), pack.encode())
            since = max(pack.retained_since.values())
            ids = orjson.dumps(list(pack.jobs))
            if not self._records.run("archive", new_id(), name, key, since, pack.spans(name), ids):
                self._blobs.delete(_file(name))
        return bool(oldest)

    def restore(self, name: str) -> None:
        if pack := self._pack(name):
            arguments: list[object] = [name, pack.key, pack.spans(name)]
            for id, record in pack.jobs.items():
                fields = [text for field, value in record.items() for text in (field, value.decode())]
                arguments += (id, pack.retained_since[id], orjson.dumps(fields))
            self._records.run("restore", *arguments)
            with suppress(JobError):  # Then it goes with the other strays.
                self._blobs.delete(_file(name))

    def has_pack(self, name: str) -> bool:
        return self._records.redis.zscore("fq:packs", name) is not None

    def find(self, key: str, id: str) -> tuple[str, Record] | None:
        """The name of the job's pack, and its record."""
        for span in names(self._records.redis.zrangebylex(f"fq:key:{key}:spans", f"[{id}", _end_of_period(id))):
            _, first, name = span.split()
            if first <= id and (pack := self._pack(name)) and id in pack.jobs:
                return name, pack.jobs[id]
        return None

    def page(
        self, key: str, after: str, down_to: str, limit: int, wanted: Callable[[Record], bool]
    ) -> tuple[dict[str, Record], str]:
        """Jobs between two ids, and the id from which on none is missing ("" if that is all of them)."""
        found: dict[str, Record] = {}
        start, read = _end_of_period(after) if after else "+", 0
        while spans := names(self._records.redis.zrevrangebylex(f"fq:key:{key}:spans", start, f"[{down_to}", 0, 64)):
            for span in spans:
                last, first, name = span.split()
                is_below = not after or last < after
                if is_below and (read == SPANS_A_PAGE or sum(id > last for id in found) > limit):
                    return found, f"{last}~"
                read += is_below
                if (not after or first < after) and (pack := self._pack(name)):
                    ids = (id for id in pack.jobs if first <= id <= last and (not after or id < after))
                    found |= {id: pack.jobs[id] for id in ids if wanted(pack.jobs[id])}
            start = f"({spans[-1]}"
        return found, ""

    def _pack(self, name: str) -> Pack | None:
        """None if it has just been restored."""
        try:
            return self._read(name)
        except JobError:
            if self.has_pack(name):
                raise
            return None

    def _read_pack(self, name: str) -> Pack:
        pack = orjson.loads(self._blobs.read(_file(name)))
        check_format(_file(name), pack["v"])
        jobs = {id: {field: text.encode() for field, text in record.items()} for id, record in pack["jobs"].items()}
        return Pack(pack["key"], jobs, pack["retained_since"])
