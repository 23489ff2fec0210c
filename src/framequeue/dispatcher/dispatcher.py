"""Sends webhooks, clears away what is old, and takes the batches that have no living dispatcher.

Any number of these may run.
"""

import logging
import threading
import time

from redis import RedisError

from framequeue.catalog import load_catalog
from framequeue.dispatcher.keeper import Keeper
from framequeue.dispatcher.previews import tend_previews
from framequeue.dispatcher.retention import Retention
from framequeue.dispatcher.sender import Sender
from framequeue.pulse import Pulse
from framequeue.settings import Settings
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.threads import ThreadGroup

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 5


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._router = Router(load_catalog(settings.catalog))
        self._queue = Queue(settings)
        self._stopping = threading.Event()
        self._woken = threading.Event()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def run(self) -> None:
        """Returns after `stop`, with its batches handed back. If a part fails, it does the same and then raises."""
        parts = ThreadGroup(self.stop)
        retention = Retention(self._settings, self._queue, self._stopping)
        parts.start(self._queue.sweep_until, self._stopping)
        parts.start(retention.tend_records)
        parts.start(retention.tend_files)
        parts.start(tend_previews, self._settings, self._stopping)
        parts.start(self._queue.records.listen_until, self._stopping, "fq:batches", lambda _: self._woken.set())
        threads = [parts.start(Sender(self._settings, self._queue, self._stopping).run)]
        pulse = Pulse(self._settings, "batches")
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                while not self._stopping.is_set() and (lease := self._queue.batches.claim()):
                    keeper = Keeper(self._settings, self._queue, self._router, lease, self._stopping)
                    threads = [thread for thread in threads if thread.is_alive()]
                    # Not a part: if it dies, its lease lapses and the batch is taken again.
                    threads.append(threading.Thread(target=keeper.run, name=lease.id, daemon=True))
                    threads[-1].start()
                pulse.beat()
            except RedisError as error:
                log.warning("cannot reach Redis: %s", error)
            self._woken.wait(self._queue.rest_seconds)  # Nothing announces that a lease has lapsed.
        deadline = time.monotonic() + STOP_PATIENCE_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        parts.raise_fault()
