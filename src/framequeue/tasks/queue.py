"""The queue as every role uses it: the records, the files, and Celery's wake-ups."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError
from redis.exceptions import OutOfMemoryError

from framequeue.jobs.errors import JobError
from framequeue.jobs.keys import Key
from framequeue.settings import Settings
from framequeue.store.batches import Batches
from framequeue.store.fleet import Fleet
from framequeue.store.jobs import Jobs
from framequeue.store.keys import Keys
from framequeue.store.records import NewJob, Record, Records, key_reused, too_many_bytes
from framequeue.store.sources import Sources, open_blobs
from framequeue.store.webhooks import Webhooks
from framequeue.tasks.app import DRAIN, celery_app, queue_name

log = logging.getLogger(__name__)


class Accepted(NamedTuple):
    id: str  # The job's own, or that of the first job with its idempotency key.
    record: Record | None  # If it is new.


def _answer(job: NewJob, id: str, created: int) -> Accepted | JobError:
    if id == "reused":
        return key_reused()
    if id == "full":
        message = f"this key may have {job.max_queued} unfinished jobs (max_queued); wait for some to end"
        return JobError("too_many_jobs", message)
    if id == "no_room":
        return too_many_bytes(job.max_stored_bytes)
    return Accepted(id, job.as_queued(created) if created and id == job.id else None)


class Queue:
    def __init__(self, settings: Settings) -> None:
        self.records = Records(settings)
        self.batches = Batches(self.records, settings.lease_seconds)
        self.fleet = Fleet(self.records, settings.lease_seconds)
        self.blobs = open_blobs(settings)
        self.jobs = Jobs(self.records, self.blobs)
        self.keys = Keys(self.records)
        self.webhooks = Webhooks(self.records)
        self.sources = Sources(settings, self.blobs)
        self.celery = celery_app(settings)
        self._lease_seconds = settings.lease_seconds
        self.tick_seconds = min(1, settings.lease_seconds / 5)
        self.rest_seconds = 2 * self.tick_seconds  # Between looks for what is seldom there.
        self.swept_at = time.monotonic()
        self._knows_store = False
        self.blobs.set_up(is_new=False)
        with suppress(RedisError):  # Then it is done before the first job, or at the first sweep.
            self._meet_store()

    def _meet_store(self) -> None:
        """An empty mount point looks like a new store, so Redis remembers where there has been one."""
        if not self._knows_store:
            if self.blobs.set_up(is_new=self.records.is_new_store(self.blobs.url)):
                with suppress(OutOfMemoryError):  # A full Redis must still be drained.
                    self.records.note_store(self.blobs.url)
            self._knows_store = True

    def submit(self, jobs: Sequence[NewJob]) -> list[Accepted | Exception]:
        """In one write. Each is accepted, or else refused with a `JobError`."""
        self._meet_store()
        ids, asleep, created = self.records.submit(jobs)
        self.wake(asleep)
        return [_answer(job, id, created) for job, id in zip(jobs, ids, strict=True)]

    def wake(self, models: Iterable[str]) -> None:
        for model in models:
            try:
                self.celery.send_task(DRAIN, queue=queue_name(model), ignore_result=True)
            except Exception as error:  # The job is safe already, and the callers' threads must go on.
                log.warning("could not wake a worker of %s; the next sweep will: %s", model, error)

    def sources_for(self, key: Key, user: str) -> Sources:
        """What a key may name in a job or a batch. The uploads that it names stay for as long as that does."""
        return self.sources.for_key(key, lambda file: bool(self.records.run("use_file", file, user)))

    def sweep_until(self, stop: threading.Event) -> None:
        """Expires, retries and reaps jobs, and makes up for lost wake-ups. Any number of these may run."""
        while not stop.wait(self.tick_seconds):
            try:
                self._meet_store()
                asleep = self.records.sweep(calm=self._lease_seconds / 2)
            except RedisError:
                continue
            self.swept_at = time.monotonic()
            self.wake(asleep)
