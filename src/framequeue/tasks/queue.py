"""The queue as every role uses it: the state in Redis, the files in the store, and Celery's wake-ups."""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from framequeue.inputs.sources import Sources
from framequeue.schema.keys import Key
from framequeue.settings import Settings
from framequeue.state import batches, claims, memos, retention
from framequeue.state.connection import State
from framequeue.state.errors import RedisError
from framequeue.state.jobs import JobRecord
from framequeue.storage.blobs import Blobs
from framequeue.storage.results import delete_result
from framequeue.tasks.archive import Archive
from framequeue.tasks.celery_app import DRAIN, celery_app, queue_name

log = logging.getLogger(__name__)


class Queue:
    def __init__(self, settings: Settings) -> None:
        self.state = State(settings)
        self.blobs = Blobs(settings)
        self.archive = Archive(self.state, self.blobs)
        self.sources = Sources(settings, self.blobs)
        self.celery = celery_app(settings)
        self._lease_seconds = settings.lease_seconds
        self.tick_seconds = min(1, settings.lease_seconds / 5)
        self.rest_seconds = 2 * self.tick_seconds  # Between looks for what is seldom there.
        self.swept_at = time.monotonic()
        self.store_is_set_up = False
        self.blobs.set_up(is_new=False)
        with suppress(RedisError):  # Then it is done before the first job, or at the first sweep.
            self.set_up_store()

    def set_up_store(self) -> None:
        """An empty mount point looks like a new store, so Redis remembers where there has been one."""
        if not self.store_is_set_up:
            if self.blobs.set_up(is_new=self.state.run(memos.is_new_store(self.blobs.url))):
                self.state.run(memos.note_store(self.blobs.url))
            self.store_is_set_up = True

    def wake(self, queues: Iterable[str]) -> None:
        for queue in queues:
            try:
                self._send_wake_up(queue)
            except Exception as error:  # The job is safe already, and the callers' threads must go on.
                log.warning("could not wake a worker of %s; the next sweep will: %s", queue, error)

    def _send_wake_up(self, queue: str) -> None:
        with self.celery.producer_or_acquire() as producer:
            try:
                self.celery.send_task(DRAIN, queue=queue_name(queue), ignore_result=True, producer=producer)
            except Exception:
                producer.connection.collect()  # Celery would keep a connection to a former primary for good.
                raise

    def sources_for(self, key: Key, user: str) -> Sources:
        """What a key may name in a job or a batch. The uploads that it names stay for as long as that does."""
        return self.sources.for_key(key, lambda file: self.state.run(retention.use_file(file, user)))

    def has_batch(self, id: str) -> bool:
        return self.state.run(batches.get(id)) is not None

    def delete_files(self, record: JobRecord) -> None:
        """Those that came with a job, and its result."""
        for file in record.blobs:
            self.blobs.delete(file)
        if record.pointer:
            delete_result(self.blobs, record.pointer)

    def sweep_until(self, stop: threading.Event) -> None:
        """Expires, retries and requeues jobs, and makes up for lost wake-ups. Any number of these may run."""
        while not stop.wait(self.tick_seconds):
            try:
                self.set_up_store()
                asleep = self.state.run(claims.sweep(self._lease_seconds / 2))
            except RedisError:
                continue
            self.swept_at = time.monotonic()
            self.wake(asleep)
