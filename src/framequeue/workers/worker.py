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

from framequeue.backends.cpu.machine import cores
from framequeue.catalog import Entry
from framequeue.sandbox.child import Child
from framequeue.sandbox.decoder_pool import DecoderPool
from framequeue.schema.errors import SetupError
from framequeue.schema.workers import WorkerInfo, hardware_of, queue_of
from framequeue.settings import Settings
from framequeue.state.channels import DraftSender
from framequeue.state.errors import RedisError
from framequeue.tasks.celery_app import DRAIN, queue_name
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.checkpoints import Checkpoints
from framequeue.workers.claims import Claims
from framequeue.workers.model_handle import ModelHandle
from framequeue.workers.pipeline import Pipeline
from framequeue.workers.reading.reader import Reader
from framequeue.workers.room import Room
from framequeue.workers.status.announcer import Announcer
from framequeue.workers.status.job_counter import JobCounter
from framequeue.workers.steps import StepLoop

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 3
TURN_TICKS = 30  # How long a batch's video may keep its place while other work is due first.


class Worker:
    def __init__(self, entry: Entry, settings: Settings, model_process: Child) -> None:
        self._entry = entry
        self._settings = settings
        self._id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        identity = WorkerInfo(id=self._id, model=entry.name, device=entry.device, revision=entry.revision)
        self._queues = [entry.name, queue_of(entry.name, hardware_of(entry.device))]
        self._queue = Queue(settings)
        with suppress(ValueError, OSError):  # Downloads take descriptors, and the usual limit is only 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._threads = ThreadGroup(self.stop)
        counter = JobCounter(self._id, entry.name)
        self._room = Room(window=2 * entry.batch_size)  # One step in the model, and the next being fetched and decoded.
        self._claims = Claims(self._queue, self._room, self._threads, counter.count)
        self._model = ModelHandle(entry, settings, model_process)
        self._announcer = Announcer(identity, settings, self._queue, self._claims, self._model, counter)
        self._pipeline: Pipeline | None = None
        self._stopping = threading.Event()
        self._stopped = threading.Event()
        self._deadline = math.inf

    def stop(self, drain_seconds: float = 0) -> None:
        """The jobs in hand get that long to finish, and then a last few seconds. A later call can only shorten it."""
        self._deadline = min(self._deadline, time.monotonic() + drain_seconds)
        self._stopping.set()

    def run(self) -> None:
        """Returns after `stop`. Raises if a loop fails, once the jobs in hand are back in the queue."""
        heartbeat = self._threads.start(self._heartbeat)
        self._threads.start(self._queue.sweep_until, self._stopped)
        self._threads.start(self._work)
        self._stopping.wait()
        if self._pipeline:
            self._pipeline.stop_claiming()
        if self._claims.attempts:
            log.info("stopping, with %d jobs in hand", len(self._claims.attempts))
        while (left := self._deadline - time.monotonic()) > 0:
            if self._room.wait_until_idle(min(left, self._queue.tick_seconds)):
                break
        self._claims.hand_back(STOP_PATIENCE_SECONDS)
        self._stopped.set()
        heartbeat.join(STOP_PATIENCE_SECONDS)
        self._threads.raise_fault()

    def _work(self) -> None:
        entry, settings, queue, model = self._entry, self._settings, self._queue, self._model
        (decoders := DecoderPool(cores() + 1)).warm_up()
        exact = entry.precision == "exact"
        reader = Reader(queue.sources, decoders, model.load(), exact, settings.decode_timeout, self._room.waiting)
        self._announcer.join()
        checkpoints = Checkpoints(queue.state, TURN_TICKS * queue.tick_seconds, self._threads)
        self._pipeline = pipeline = Pipeline(entry, queue, self._room, self._claims, reader, checkpoints, model)
        self._threads.start((drafts := DraftSender(queue.state)).send_forever)
        self._threads.start(self._consume, pipeline)
        self._threads.start(self._poll, pipeline)
        self._announce()
        StepLoop(model, pipeline.pieces, self._claims, checkpoints, drafts).run(queue.tick_seconds)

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
            hostname=self._id,
            pool_cls="solo",
            queues=[queue_name(name) for name in self._queues],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
        raise RuntimeError("Celery stopped consuming")

    def _poll(self, pipeline: Pipeline) -> None:
        """Celery wakes a worker at once, but not while Redis is full, or while it waits to reconnect."""
        while not self._stopped.is_set():
            if reopened := self._room.reopened.wait(self._queue.tick_seconds):
                self._room.reopened.clear()
            if (reopened or self._announcer.backlog) and not self._stopping.is_set():
                pipeline.drain()

    def _heartbeat(self) -> None:
        while True:
            with suppress(RedisError):
                self._claims.renew()
            self._announce()
            if self._stopped.wait(self._queue.tick_seconds):
                return self._announce()

    def _announce(self) -> None:
        try:
            self._announcer.announce(
                stopping=self._stopping.is_set(), stopped=self._stopped.is_set(), fault=self._threads.fault
            )
        except SetupError as error:
            self._threads.fail(error)
        except RedisError as error:
            log.warning("cannot reach Redis: %s", error)
