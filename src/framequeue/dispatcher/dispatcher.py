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
        """Returns after `stop`, with its batches handed back."""
        threading.Thread(target=self._queue.sweep_until, args=[self._stopping], daemon=True).start()
        retention = Retention(self._settings, self._queue, self._stopping)
        for chore in (retention.tend_records, retention.tend_files):
            threading.Thread(target=chore, daemon=True).start()
        threading.Thread(target=tend_previews, args=[self._settings, self._stopping], daemon=True).start()
        threads = [threading.Thread(target=Sender(self._settings, self._queue, self._stopping).run, daemon=True)]
        threads[0].start()
        pulse = Pulse(self._settings, "batches")
        listening = (self._stopping, "fq:batches", lambda _: self._woken.set())
        threading.Thread(target=self._queue.records.listen_until, args=listening, daemon=True).start()
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                while not self._stopping.is_set() and (lease := self._queue.batches.claim()):
                    keeper = Keeper(self._settings, self._queue, self._router, lease, self._stopping)
                    threads = [thread for thread in threads if thread.is_alive()]
                    threads.append(threading.Thread(target=keeper.run, name=lease.id, daemon=True))
                    threads[-1].start()
                pulse.beat()
            except RedisError as error:
                log.warning("cannot reach Redis: %s", error)
            self._woken.wait(self._queue.rest_seconds)  # Nothing announces that a lease has lapsed.
        deadline = time.monotonic() + STOP_PATIENCE_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
