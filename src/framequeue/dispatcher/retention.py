"""Removes what has had its time, and keeps finished jobs within their share of Redis."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable
from itertools import islice

from redis import RedisError

from framequeue.jobs.batch import BATCH_PREFIX
from framequeue.jobs.errors import JobError
from framequeue.jobs.job import made_at, new_id
from framequeue.jobs.keys import OPERATOR
from framequeue.settings import DAY, Settings
from framequeue.store.blobs import AREAS, OWN_NAME
from framequeue.store.jobs import owns_file
from framequeue.store.quota import SLOWEST_REQUEST_SECONDS
from framequeue.store.records import Record, as_record, microseconds, names
from framequeue.store.sources import UPLOAD, upload_key
from framequeue.tasks.queue import Queue

log = logging.getLogger(__name__)

AT_ONCE = 500
# Listing a week of files is slow, and costs money on AWS.
LISTINGS_A_RETENTION = 7


class Retention:
    def __init__(self, settings: Settings, queue: Queue, stopping: threading.Event) -> None:
        self._settings = settings
        self._queue = queue
        self._records = queue.records
        self._stopping = stopping

    def tend_records(self) -> None:
        self._repeat(lambda: self._retire() or self._queue.jobs.archive.make_room(self._settings.result_bytes))

    def tend_files(self) -> None:
        self._repeat(lambda: self._settle_holds() or self._remove_strays_if_due())

    def _repeat(self, chore: Callable[[], bool]) -> None:
        """A chore says whether it has more to do at once."""
        busy = False
        while not self._stopping.wait(0 if busy else self._queue.rest_seconds):
            try:
                busy = chore()
            except Exception as error:
                log.warning(
                    "retention will try again: %s", error, exc_info=not isinstance(error, RedisError | JobError)
                )
                busy = self._stopping.wait(self._settings.lease_seconds)

    def _retire(self) -> bool:
        jobs, packs, more = self._records.run("retire", microseconds(self._settings.retention_seconds), AT_ONCE)
        if hidden := {id.decode(): record for id, fields in jobs if (record := as_record(fields))}:
            self._queue.jobs.drop(hidden)
        if packs and not more:
            self._queue.jobs.archive.restore(packs[0].decode())
        return bool(more or packs)

    def _settle_holds(self) -> bool:
        """Counts an upload at its real size, and gives back what a request that broke off had set aside."""
        due = names(self._records.run("due_holds"))
        for name in due:
            size = self._queue.blobs.size(name) if name.startswith("uploads/") else None
            self._records.run("settle_hold", name, size or 0, microseconds(self._settings.retention_seconds))
        return len(due) >= AT_ONCE

    def _remove_strays_if_due(self) -> bool:
        age, turn = self._settings.retention_seconds, new_id()
        since = self._records.redis.get("fq:retention:since") or self._adopt_earlier_jobs()
        if float(since) > time.time() - age or self._records.recall("listing"):
            return False
        if self._records.remember("listing", turn, math.ceil(age / LISTINGS_A_RETENTION)) != turn:
            return False
        try:
            self._remove_strays(age)
        except JobError:
            self._records.redis.delete("fq:memo:listing")  # Or a moment's outage would put it off for a day.
            raise
        return False

    def _remove_strays(self, age: float) -> None:
        """Uploads that nothing uses any more, and the files of lost attempts and of requests that broke off."""
        keys = [OPERATOR, *self._queue.keys.all()]
        for area in AREAS:
            self._queue.blobs.drop_partial(area, time.time() - SLOWEST_REQUEST_SECONDS)
            for file, written in self._queue.blobs.written_before(area, time.time() - age):
                if (name := OWN_NAME.fullmatch(file)) and self._is_stray(file, name[1], written, keys):
                    self._queue.blobs.delete(file)
                    if area == "uploads":
                        self._records.run("release_bytes", file)

    def _is_stray(self, file: str, id: str, written: float, keys: list[str]) -> bool:
        if file.startswith("archive/"):
            return _is_ours(id, written) and not self._queue.jobs.archive.has_pack(id)
        if file.startswith("uploads/"):
            users = names(self._records.redis.smembers(f"fq:uses:{file}"))
            if not _is_ours(id, written) or any(self._still_uses(user, keys) for user in users if user != "gone"):
                return False
            return bool(self._records.run("condemn_file", file, len(users)))
        if record := self._job(id, keys):
            return "finished" in record and not owns_file(record, file)
        # A batch's items have digests for ids, so their files are known by the attempt's token.
        return _is_ours(id, written) or bool(re.fullmatch(r"results/\w+\.[0-9a-f]{16}\..+", file))

    def _still_uses(self, user: str, keys: list[str]) -> bool:
        if made_at(user) > time.time() - self._settings.retention_seconds:
            return True  # Its request may still be on its way.
        return self._queue.batches.knows(user) if user.startswith(BATCH_PREFIX) else bool(self._job(user, keys))

    def _job(self, id: str, keys: list[str]) -> Record | None:
        return self._records.get(id) or next(filter(None, (self._queue.jobs.stored(key, id) for key in keys)), None)

    def _adopt_earlier_jobs(self) -> float:
        """What was stored before there was any retention gets its whole time, from now."""
        for index in ("fq:jobs", "fq:batches"):
            ids = (id for id, _ in self._records.redis.zscan_iter(index, count=AT_ONCE))
            while some := list(islice(ids, AT_ONCE)):
                for id, spec in self._records.run("adopt", *some):
                    for url in re.findall(f"{UPLOAD}[0-9a-f]{{32}}", spec.decode()):
                        self._records.run("use_file", upload_key(url), id)
        self._records.redis.set("fq:retention:since", now := time.time(), nx=True)
        return now


def _is_ours(id: str, written: float) -> bool:
    """A user's file may have a name like ours by chance, but not one that also says when it was written."""
    return abs(made_at(id) - written) < 30 * DAY
