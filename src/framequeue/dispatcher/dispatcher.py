"""Starts the dispatcher's loops, and takes the batches that have no living dispatcher. Any number may run."""

import asyncio
import logging
import threading
import time
from concurrent import futures
from concurrent.futures import Future

from framequeue.catalog import load_catalog
from framequeue.dispatcher.batches.batch_runner import BatchRunner
from framequeue.dispatcher.retention import Retention
from framequeue.dispatcher.thumbnails import Thumbnails
from framequeue.dispatcher.webhooks.sender import Sender
from framequeue.liveness import LivenessFile
from framequeue.settings import Settings
from framequeue.state.batches import Lease
from framequeue.state.channels import Subscriber
from framequeue.state.errors import RedisError
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.threads import ThreadGroup, in_background

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 5


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._router = Router(load_catalog(settings.catalog))
        self._queue = Queue(settings)
        self._stopping = threading.Event()
        self._woken = threading.Event()
        self._threads = ThreadGroup(self.stop)
        self._thumbnails = Thumbnails(self._queue.sources)

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def run(self) -> None:
        """Returns after `stop`, with its batches handed back. If a loop fails, it does the same and then raises."""
        retention = Retention(self._settings, self._queue, self._stopping)
        self._threads.start(self._queue.sweep_until, self._stopping)
        self._threads.start(retention.expire_records)
        self._threads.start(retention.remove_files)
        self._threads.start(self._thumbnails.serve_until, self._queue.state, self._stopping)
        sending = self._threads.start(lambda: asyncio.run(self._send_and_listen()))
        running = self._take_batches()
        deadline = time.monotonic() + STOP_PATIENCE_SECONDS
        futures.wait(running, STOP_PATIENCE_SECONDS)
        sending.join(max(0, deadline - time.monotonic()))
        self._threads.raise_fault()

    async def _send_and_listen(self) -> None:
        subscriber, sender = Subscriber(self._queue.state), Sender(self._settings, self._queue, self._stopping)
        with subscriber.due("batches", self._woken.set), subscriber.due("deliveries", sender.wake):
            async with self._threads.running(subscriber.run()):
                await sender.run()
        await self._queue.state.close_async()

    def _take_batches(self) -> list[Future[None]]:
        """Until it is stopping. Returns the batches that may still be running."""
        liveness, running = LivenessFile(self._settings, "batches"), list[Future[None]]()
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                while not self._stopping.is_set() and (lease := Lease.claim(self._queue.state)):
                    runner = BatchRunner(
                        self._settings, self._queue, self._router, self._thumbnails, lease, self._stopping
                    )
                    running = [*(x for x in running if not x.done()), in_background(runner.run)]
                liveness.beat()
            except RedisError as error:
                log.warning("cannot reach Redis: %s", error)
            self._woken.wait(self._queue.rest_seconds)  # Nothing announces that a lease has lapsed.
        return running
