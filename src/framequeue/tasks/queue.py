"""The queue as every role uses it: the records, the files, and Celery's wake-ups."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

from redis import RedisError

from framequeue.jobs.errors import JobError
from framequeue.jobs.keys import Key
from framequeue.settings import Settings
from framequeue.store.batches import Batches
from framequeue.store.fleet import Fleet
from framequeue.store.jobs import Jobs
from framequeue.store.keys import Keys
from framequeue.store.records import NewJob, Record, Records
from framequeue.store.sources import Sources, open_blobs
from framequeue.store.webhooks import Webhooks
from framequeue.tasks.app import DRAIN, celery_app, queue_name
from framequeue.tasks.grouping import Grouper

log = logging.getLogger(__name__)


class Accepted(NamedTuple):
    id: str  # The job's own, or that of the first job with its idempotency key.
    record: Record | None  # If it is new.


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
        self.swept_at = time.monotonic()

    def submit(self, job: NewJob) -> Future[Accepted]:
        """Resolves once the job is on disk."""
        future: Future[Accepted] = Future()
        future.set_running_or_notify_cancel()  # A caller that hangs up must not cancel it under the writer.
        self._submissions.add((job, future))
        return future

    @cached_property
    def _submissions(self) -> Grouper[tuple[NewJob, Future[Accepted]]]:
        return Grouper(self._write)

    def _write(self, group: list[tuple[NewJob, Future[Accepted]]]) -> None:
        try:
            ids, asleep, created = self.records.submit([job for job, _ in group])
        except Exception as error:
            for _, future in group:
                future.set_exception(error)
            return
        self.wake(asleep)
        for (job, future), id in zip(group, ids, strict=True):
            if id == "reused":
                message = "this Idempotency-Key was used with a different request"
                future.set_exception(JobError("idempotency_key_reused", message))
            elif id == "full":
                message = f"this key may have {job.max_queued} unfinished jobs (max_queued); wait for some to end"
                future.set_exception(JobError("too_many_jobs", message))
            else:
                future.set_result(Accepted(id, job.as_queued(created) if created and id == job.id else None))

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
                asleep = self.records.sweep(reap=True, calm=self._lease_seconds / 2)
            except RedisError:
                continue
            self.swept_at = time.monotonic()
            self.wake(asleep)
