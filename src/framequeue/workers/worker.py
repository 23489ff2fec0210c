"""Starts the parts of a worker, and stops them in order."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from redis import RedisError

from framequeue.backends.cpu.machine import cores
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.jobs.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.store.drafts import DraftSender
from framequeue.tasks.app import DRAIN, queue_name
from framequeue.tasks.queue import Queue
from framequeue.workers.decoders import Decoders
from framequeue.workers.ledger import Ledger
from framequeue.workers.pipeline import Pipeline
from framequeue.workers.reader import Reader
from framequeue.workers.resident import Resident

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 3


class Worker:
    def __init__(self, entry: Entry, settings: Settings) -> None:
        self._entry = entry
        self._settings = settings
        id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._info = WorkerInfo(id=id, model=entry.name, device=entry.device)
        self._queue = Queue(settings)
        # One batch in the model, and the next being fetched and decoded.
        self._ledger = Ledger(self._queue, window=2 * entry.batch_size)
        self._pipeline: Pipeline | None = None
        self._fault: BaseException | None = None
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        """Returns after `stop`. Raises if a part fails, once the jobs in hand are back in the queue."""
        keeper = self._start(self._keep)
        self._start(lambda: self._queue.sweep_until(self._stopped))
        self._start(self._work)
        self._stopping.wait()
        if self._pipeline:
            self._pipeline.stop_claiming()
        self._ledger.hand_back(STOP_PATIENCE_SECONDS)
        self._stopped.set()
        keeper.join(STOP_PATIENCE_SECONDS)
        if self._fault:
            raise self._fault

    def _start(self, part: Callable[[], None]) -> threading.Thread:
        """A worker with a part missing would hold jobs and do nothing, so the end of any part ends it all."""

        def run() -> None:
            try:
                part()
            except BaseException as error:
                self._fault = self._fault or error
                if isinstance(error, SetupError):
                    self._info.state, self._info.detail = "failed", str(error)
            self.stop()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _work(self) -> None:
        entry, settings = self._entry, self._settings
        model = Resident(entry, settings, self._info)
        decoders = Decoders(cores() + 1)
        exact = entry.precision == "exact"
        reader = Reader(self._queue.sources, decoders, model.load(), exact, settings.decode_timeout)
        drafts = DraftSender(settings)
        self._start(drafts.send_forever)
        self._pipeline = pipeline = Pipeline(entry, self._queue, self._ledger, reader, model, drafts)
        self._start(lambda: self._consume(pipeline))
        self._announce()
        pipeline.run_batches()

    def _consume(self, pipeline: Pipeline) -> None:
        app = self._queue.celery
        app.set_current()

        def drain() -> None:
            if self._stopping.is_set():
                self._queue.wake([self._entry.name])  # The wake-up was meant for a worker that stays.
                self._stopped.wait()
            pipeline.drain()

        app.task(drain, name=DRAIN, shared=False)
        # `solo`: while `drain` waits for room it takes no more wake-ups, which leaves them to idle workers.
        app.WorkController(
            hostname=self._info.id,
            pool_cls="solo",
            queues=[queue_name(self._entry.name)],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
        raise RuntimeError("Celery stopped consuming")

    def _keep(self) -> None:
        while True:
            with suppress(RedisError):
                self._ledger.renew()
            self._announce()
            if self._stopped.wait(self._queue.tick_seconds):
                return self._announce()

    def _announce(self) -> None:
        try:
            # A failure stays on show for a while, so that the jobs that wait can say why.
            leaving = self._stopping.is_set() and self._info.state != "failed"
            self._queue.records.announce(self._info, leaving=leaving)
        except RedisError as error:
            log.warning("cannot reach Redis: %s", error)
