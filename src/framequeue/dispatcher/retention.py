"""Removes old jobs, batches and files, and keeps finished jobs within their share of Redis."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from framequeue.schema.batch import BATCH_PREFIX
from framequeue.schema.errors import JobError
from framequeue.schema.job import made_at, new_id
from framequeue.schema.keys import OPERATOR
from framequeue.settings import DAY, Settings
from framequeue.state import archive, jobs, keys, memos, quota, retention
from framequeue.state.errors import RedisError
from framequeue.state.jobs import JobRecord
from framequeue.state.quota import SLOWEST_REQUEST_SECONDS
from framequeue.storage.blobs import AREAS, OWN_NAME
from framequeue.tasks.queue import Queue

log = logging.getLogger(__name__)

AT_ONCE = 500
DELETERS = 16
# Listing a week of files is slow, and costs money on AWS.
LISTINGS_A_RETENTION = 7


class Retention:
    def __init__(self, settings: Settings, queue: Queue, stopping: threading.Event) -> None:
        self._settings = settings
        self._seconds = settings.retention_seconds
        self._queue = queue
        self._run = queue.state.run
        self._stopping = stopping

    def expire_records(self) -> None:
        self._repeat(lambda: self._expire() or self._queue.archive.make_room(self._settings.result_bytes))

    def remove_files(self) -> None:
        self._repeat(lambda: self._correct_reservations() or self._remove_unused_files_if_due())

    def _repeat(self, chore: Callable[[], bool]) -> None:
        """A chore returns whether it has more to do at once."""
        busy = False
        while not self._stopping.wait(0 if busy else self._queue.rest_seconds):
            try:
                busy = chore()
            except Exception as error:
                log.warning(
                    "retention will try again: %s", error, exc_info=not isinstance(error, RedisError | JobError)
                )
                busy = self._stopping.wait(self._settings.lease_seconds)

    def _expire(self) -> bool:
        expired = self._run(retention.expire(self._seconds, AT_ONCE))
        if expired.hidden:
            with ThreadPoolExecutor(DELETERS) as pool:
                list(pool.map(self._queue.delete_files, expired.hidden))
            self._run(retention.drop_hidden(expired.hidden))
        if expired.packs and not expired.more:
            self._queue.archive.restore(expired.packs[0])
        return bool(expired.more or expired.packs)

    def _correct_reservations(self) -> bool:
        """Counts an upload at its real size, and gives back what a request that broke off had set aside."""
        due = self._run(quota.due_reservations())
        for name in due:
            size = self._queue.blobs.driver.size(name) if name.startswith("uploads/") else None
            self._run(quota.correct(name, size or 0, self._seconds))
        return len(due) >= AT_ONCE

    def _remove_unused_files_if_due(self) -> bool:
        """One dispatcher lists the store, a few times in each period of retention."""
        ours, pause = new_id(), math.ceil(self._seconds / LISTINGS_A_RETENTION)
        if not self._run(memos.recall("listing")) and self._run(memos.remember("listing", ours, pause)) == ours:
            try:
                self._remove_unused_files()
            except JobError:
                self._run(memos.forget("listing"))  # Or a moment's outage would put it off for a day.
                raise
        return False

    def _remove_unused_files(self) -> None:
        """Uploads that nothing uses any more, and the files of lost attempts and of requests that broke off."""
        driver, key_names = self._queue.blobs.driver, [OPERATOR, *self._run(keys.by_name())]
        for area in AREAS:
            driver.drop_partial(f"{area}/", SLOWEST_REQUEST_SECONDS)
            for file in driver.walk(f"{area}/"):
                is_old = not (file.error or file.passed_over) and file.modified < time.time() - self._seconds
                if (
                    is_old
                    and (name := OWN_NAME.fullmatch(file.name))
                    and self._is_unused(file.name, name[1], file.modified, key_names)
                ):
                    driver.delete(file.name)
                    if area == "uploads":
                        self._run(quota.release(file.name))

    def _is_unused(self, file: str, id: str, written: float, key_names: list[str]) -> bool:
        if file.startswith("archive/"):
            return _is_ours(id, written) and not self._run(archive.has_pack(id))
        if file.startswith("uploads/"):
            users = self._run(retention.file_users(file))
            if not _is_ours(id, written) or any(self._still_uses(user, key_names) for user in users):
                return False
            return self._run(retention.mark_gone(file, len(users)))
        if record := self._job(id, key_names):
            return not (record.is_unfinished or record.owns_file(file))
        # A batch's items have digests for ids, so their files are known by the attempt's token.
        return _is_ours(id, written) or bool(re.fullmatch(r"results/\w+\.[0-9a-f]{16}\..+", file))

    def _still_uses(self, user: str, key_names: list[str]) -> bool:
        if made_at(user) > time.time() - self._seconds:
            return True  # Its request may still be on its way.
        return self._queue.has_batch(user) if user.startswith(BATCH_PREFIX) else bool(self._job(user, key_names))

    def _job(self, id: str, key_names: list[str]) -> JobRecord | None:
        archived = (self._queue.archive.find(key, id) for key in key_names)
        return self._run(jobs.get(id)) or next(filter(None, archived), None)


def _is_ours(id: str, written: float) -> bool:
    """A user's file may have a name like ours by chance, but not one that also says when it was written."""
    return abs(made_at(id) - written) < 30 * DAY
