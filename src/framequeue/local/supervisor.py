"""The roles of `framequeue serve`: a worker for each model that is named or has had a job, and a dispatcher."""

import logging
import time

from framequeue.catalog import load_catalog
from framequeue.local.role_processes import start_role
from framequeue.processes import Process
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.workers import WorkerInfo, hardware_of, queue_of
from framequeue.settings import Settings
from framequeue.state import fleet
from framequeue.state.claims import Claimer, Outcome, commit
from framequeue.state.connection import State
from framequeue.state.encoding import encode_failure
from framequeue.state.fleet import Overview

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 15
RESTART_SECONDS = 2.0
HEAD_START_SECONDS = 0.9  # Of the first worker over the dispatcher, whose imports would hold up its own.
REFUSED_AT_ONCE = 1000


class Supervisor:
    def __init__(self, settings: Settings, state: State, catalog: list[str], named: list[str]) -> None:
        # Whoever stops `serve` is waiting, and a job that is handed back loses only time.
        self._settings = settings.model_copy(update={"drain_seconds": 0})
        self._state = state
        self.catalog = catalog
        self._hardware = {name: hardware_of(entry.device) for name, entry in load_catalog(settings.catalog).items()}
        self._named = named
        self._wanted = set(named)
        self._workers: dict[str, Process] = {}
        self._not_before: dict[str, float] = {}
        self._dispatcher: Process | None = None
        self._dispatcher_due = time.monotonic() + HEAD_START_SECONDS

    def reconcile(self, overview: Overview) -> None:
        for queue in overview.queues:
            if queue.queued and (hardware := self._hardware.get(queue.model)):
                if queue.hardware in (None, hardware):
                    self._wanted.add(queue.model)
                else:
                    cause = f"this service runs {queue.model} on {hardware}, and not on {queue.hardware}"
                    self._refuse(queue_of(queue.model, queue.hardware), cause)
        for model in list(self._wanted):
            worker = self._workers.get(model)
            if worker is None:
                if time.monotonic() >= self._not_before.get(model, 0):
                    self._workers[model] = start_role(self._settings, "worker", f"--model={model}")
            elif worker.exit_code is not None:
                self._ended(model, self._workers.pop(model).stop())
        if self._dispatcher and self._dispatcher.exit_code is not None:
            log.warning("the dispatcher ended with code %d", self._dispatcher.stop())
            self._dispatcher = None
        if not self._dispatcher and time.monotonic() > self._dispatcher_due:
            self._dispatcher = start_role(self._settings, "dispatcher")
            self._dispatcher_due = time.monotonic() + RESTART_SECONDS

    def _ended(self, model: str, code: int) -> None:
        workers = [worker for worker in self._state.run(fleet.overview()).workers if worker.model == model]
        if failed := [worker for worker in workers if worker.state == "failed"]:
            for worker in failed:
                self._state.run(fleet.announce(worker, leaving=True))
            self._give_up(failed[0])
        else:
            log.warning("the worker of %s ended with code %d; starting another", model, code)
            self._not_before[model] = time.monotonic() + RESTART_SECONDS

    def _give_up(self, worker: WorkerInfo) -> None:
        """No other worker will come, so the jobs end with the cause. A later job tries the model again."""
        if worker.model in self._named:
            raise SetupError(f"{worker.model} could not be loaded")
        self._wanted.remove(worker.model)
        for hardware in (None, hardware_of(worker.device)):
            self._refuse(queue_of(worker.model, hardware), worker.detail)

    def _refuse(self, queue: str, cause: str) -> None:
        claimer, body = Claimer(self._state, queue), encode_failure(JobError("model_unavailable", cause))
        while claims := claimer.claim(REFUSED_AT_ONCE, REFUSED_AT_ONCE).claims:
            self._state.run(commit([Outcome(claim, "failed", body) for claim in claims]))

    def stop(self) -> None:
        processes = [*self._workers.values(), *filter(None, [self._dispatcher])]
        for process in processes:
            process.ask_to_stop()
        for process in processes:
            process.stop(STOP_PATIENCE_SECONDS)
