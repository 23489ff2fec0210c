"""Starts the parts of a worker, and stops them in order."""

import logging
import math
import os
import resource
import secrets
import socket
import threading
import time
from contextlib import suppress

from kombu import Queue as WakeUps
from redis import RedisError

from framequeue.backends.cpu.machine import cores
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.jobs.workers import WorkerInfo, hardware_of, queue_of
from framequeue.logs import redact
from framequeue.settings import Settings
from framequeue.store.drafts import DraftSender
from framequeue.tasks.app import DRAIN, queue_name
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.announcer import Announcer
from framequeue.workers.child import Child
from framequeue.workers.decoders import Decoders
from framequeue.workers.ledger import Ledger
from framequeue.workers.meter import Meter
from framequeue.workers.pipeline import Pipeline
from framequeue.workers.reader import Reader
from framequeue.workers.resident import Resident

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 3


class Worker:
    def __init__(self, entry: Entry, settings: Settings, model_process: Child) -> None:
        self._entry = entry
        self._settings = settings
        id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._info = WorkerInfo(id=id, model=entry.name, device=entry.device, revision=entry.revision)
        self._queues = [entry.name, queue_of(entry.name, hardware_of(entry.device))]
        self._queue = Queue(settings)
        with suppress(ValueError, OSError):  # Downloads take descriptors, and the usual limit is only 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._parts = ThreadGroup(self._part_ended)
        meter = Meter(self._info)
        # One batch in the model, and the next being fetched and decoded.
        self._ledger = Ledger(self._queue, self._parts, window=2 * entry.batch_size, committed=meter.count)
        self._model = Resident(entry, settings, self._info, model_process)
        self._announcer = Announcer(self._info, settings, self._queue, self._ledger, self._model, meter)
        self._pipeline: Pipeline | None = None
        self._fault: BaseException | None = None
        self._stopping = threading.Event()
        self._stopped = threading.Event()
        self._deadline = math.inf

    def stop(self, drain_seconds: float = 0) -> None:
        """The jobs in hand get that long to finish, and then a last few seconds. A later call can only shorten it."""
        self._deadline = min(self._deadline, time.monotonic() + drain_seconds)
        self._stopping.set()

    def run(self) -> None:
        """Returns after `stop`. Raises if a part fails, once the jobs in hand are back in the queue."""
        keeper = self._parts.start(self._keep)
        self._parts.start(lambda: self._queue.sweep_until(self._stopped))
        self._parts.start(self._work)
        self._stopping.wait()
        if self._pipeline:
            self._pipeline.stop_claiming()
        if self._ledger.attempts:
            log.info("stopping, with %d jobs in hand", len(self._ledger.attempts))
        while (left := self._deadline - time.monotonic()) > 0:
            if self._ledger.wait_until_idle(min(left, self._queue.tick_seconds)):
                break
        self._ledger.hand_back(STOP_PATIENCE_SECONDS)
        self._stopped.set()
        keeper.join(STOP_PATIENCE_SECONDS)
        if self._fault:
            raise self._fault

    def _part_ended(self) -> None:
        if self._parts.fault:
            self._fail(self._parts.fault)
        self.stop()

    def _fail(self, error: BaseException) -> None:
        self._fault = self._fault or error
        if isinstance(error, SetupError):
            self._info.state, self._info.detail = "failed", redact(str(error))
        self.stop()

    def _work(self) -> None:
        entry, settings, model = self._entry, self._settings, self._model
        decoders = Decoders(cores() + 1)
        exact = entry.precision == "exact"
        reader = Reader(
            self._queue.sources, decoders, model.load(), exact, settings.decode_timeout, self._ledger.waiting
        )
        self._announcer.join()
        drafts = DraftSender(settings)
        self._parts.start(drafts.send_forever)
        self._pipeline = pipeline = Pipeline(entry, self._queue, self._ledger, reader, model, drafts, self._parts)
        self._parts.start(lambda: self._consume(pipeline))
        self._parts.start(lambda: self._look(pipeline))
        self._announce()
        pipeline.run_batches()

    def _consume(self, pipeline: Pipeline) -> None:
        app = self._queue.celery
        app.set_current()

        def drain() -> None:
            if self._stopping.is_set():
                self._queue.wake(self._queues)  # The wake-up was meant for a worker that stays.
                self._stopped.wait()
            pipeline.drain()

        app.task(drain, name=DRAIN, shared=False)
        for name in self._queues:  # A list needs no declaring, and a full Redis would refuse it.
            app.amqp.queues.add(WakeUps(queue_name(name), no_declare=True))
        # `solo`: while `drain` waits for room it takes no more wake-ups, which leaves them to idle workers.
        app.WorkController(
            hostname=self._info.id,
            pool_cls="solo",
            queues=[queue_name(name) for name in self._queues],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
        raise RuntimeError("Celery stopped consuming")

    def _look(self, pipeline: Pipeline) -> None:
        """Celery wakes a worker at once, but not while Redis is full, or while it waits to reconnect."""
        while not self._stopped.is_set():
            if reopened := self._ledger.reopened.wait(self._queue.tick_seconds):
                self._ledger.reopened.clear()
            if (reopened or self._announcer.backlog) and not self._stopping.is_set():
                pipeline.drain()

    def _keep(self) -> None:
        while True:
            with suppress(RedisError):
                self._ledger.renew()
            self._announce()
            if self._stopped.wait(self._queue.tick_seconds):
                return self._announce()

    def _announce(self) -> None:
        try:
            self._announcer.announce(stopping=self._stopping.is_set(), stopped=self._stopped.is_set())
        except SetupError as error:
            self._fail(error)
        except RedisError as error:
            log.warning("cannot reach Redis: %s", error)
