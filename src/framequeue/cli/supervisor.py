"""The roles of `framequeue serve`: a worker for each model that is named or has had a job, and a dispatcher."""

import logging
import os
import time

from framequeue.jobs.errors import JobError, SetupError
from framequeue.jobs.workers import WorkerInfo
from framequeue.processes import Process, python_command
from framequeue.settings import Settings
from framequeue.store.records import Outcome, Overview, Records, failure

log = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 15
RESTART_SECONDS = 2.0
REFUSED_AT_ONCE = 1000


class Supervisor:
    def __init__(self, settings: Settings, records: Records, catalog: list[str], named: list[str]) -> None:
        self._settings = settings
        self._records = records
        self.catalog = catalog
        self._named = named
        self._wanted = set(named)
        self._workers: dict[str, Process] = {}
        self._not_before: dict[str, float] = {}
        self._dispatcher: Process | None = None
        self._dispatcher_started = -RESTART_SECONDS

    def tend(self, overview: Overview) -> None:
        self._wanted.update(model for model in self.catalog if overview.backlogs.get(model))
        for model in list(self._wanted):
            worker = self._workers.get(model)
            if worker is None:
                if time.monotonic() >= self._not_before.get(model, 0):
                    self._workers[model] = self._start("worker", f"--model={model}")
            elif worker.exit_code is not None:
                self._ended(model, self._workers.pop(model).stop())
        if self._dispatcher and self._dispatcher.exit_code is not None:
            log.warning("the dispatcher ended with code %d", self._dispatcher.stop())
            self._dispatcher = None
        if overview.batches and not self._dispatcher and time.monotonic() > self._dispatcher_started + RESTART_SECONDS:
            self._dispatcher, self._dispatcher_started = self._start("dispatcher"), time.monotonic()

    def _start(self, *role: str) -> Process:
        settings = self._settings
        folders = [f"--allow={folder}" for folder in settings.allow if folder.is_dir()]
        variables = {
            "FRAMEQUEUE_REDIS_URL": settings.redis_url,
            "FRAMEQUEUE_ALLOW_NETWORKS": ",".join(map(str, settings.allow_networks)),
        }
        command = python_command("framequeue", *role, f"--data={settings.data}", *folders)
        return Process(command, env=os.environ | variables)

    def _ended(self, model: str, code: int) -> None:
        workers = [worker for worker in self._records.overview().workers if worker.model == model]
        if failed := next((worker for worker in workers if worker.state == "failed"), None):
            self._give_up(failed)
        else:
            log.warning("the worker of %s ended with code %d; starting another", model, code)
            self._not_before[model] = time.monotonic() + RESTART_SECONDS

    def _give_up(self, worker: WorkerInfo) -> None:
        """No other worker will come, so the jobs end with the cause. A later job tries the model again."""
        self._records.announce(worker, leaving=True)
        if worker.model in self._named:
            raise SetupError(f"{worker.model} could not be loaded")
        self._wanted.remove(worker.model)
        cause = failure(JobError("model_unavailable", worker.detail))
        while claims := self._records.claim(worker.model, REFUSED_AT_ONCE, REFUSED_AT_ONCE).claims:
            self._records.commit([Outcome(claim, "failed", cause) for claim in claims])

    def stop(self) -> None:
        processes = [*self._workers.values(), *filter(None, [self._dispatcher])]
        for process in processes:
            process.ask_to_stop()
        for process in processes:
            process.stop(STOP_PATIENCE_SECONDS)
