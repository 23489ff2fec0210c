"""Tells the fleet, and the container's health check, how a worker stands."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from framequeue.liveness import LivenessFile
from framequeue.logs import redact
from framequeue.schema.errors import SetupError
from framequeue.schema.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.state import fleet
from framequeue.state.errors import RedisError
from framequeue.tasks.queue import Queue
from framequeue.workers.claims import Claims
from framequeue.workers.model_handle import ModelHandle
from framequeue.workers.status.job_counter import JobCounter
from framequeue.workers.status.rate_meter import RateMeter
from framequeue.workers.status.stall_detector import StallDetector


@dataclass(eq=False)
class Announcer:
    """Makes each `WorkerInfo` afresh, from what the other parts of the worker own."""

    _identity: WorkerInfo
    _settings: Settings
    _queue: Queue
    _claims: Claims
    _model: ModelHandle
    _counter: JobCounter

    def __post_init__(self) -> None:
        self._meter = RateMeter()
        self._lease_seconds = self._settings.lease_seconds
        self._stalls = StallDetector(self._settings.stall_seconds)
        self._liveness = LivenessFile(
            self._settings, f"{self._identity.model} on {self._identity.device}", self._settings.lease_seconds
        )
        self._joined = False
        self.backlog = 0  # The jobs that waited for this worker at its last announcement.
        self._announcing = threading.Lock()

    def join(self) -> None:
        """Returns once the loaded weights may serve the model. A holder of others that has died lapses in a lease."""
        refused_since = None
        while True:
            with suppress(RedisError), self._announcing:
                standing = self._queue.state.run(fleet.announce(self._info(stopping=False)))
                if standing.weights == self._model.status.weights:
                    self._joined = True
                    return
                refused_since = refused_since or time.monotonic()
                if time.monotonic() - refused_since > self._lease_seconds:
                    raise self._other_weights(standing.weights)
            time.sleep(self._queue.tick_seconds)

    def announce(self, *, stopping: bool, stopped: bool, fault: BaseException | None) -> None:
        """Raises if other weights have taken the model over, as they may while this worker is frozen or cut off."""
        with self._announcing:
            info = self._info(stopping, fault)
            # A failure stays on show for a while, so that the jobs that wait can say why.
            leaving = stopped and info.state != "failed"
            weights, self.backlog = self._queue.state.run(fleet.announce(info, leaving=leaving))
        if info.state == "ready":
            if weights != info.weights:
                raise self._other_weights(weights)
            self._liveness.beat()

    def _info(self, stopping: bool, fault: BaseException | None = None) -> WorkerInfo:
        attempts, counter, meter = self._claims.attempts, self._counter, self._meter
        meter.sample(len(attempts), counter.jobs, self._model.busy_seconds)
        figures: dict[str, Any] = {"running": len(attempts), "jobs": counter.jobs, "stages": counter.stages}
        figures |= {"rate": meter.rate, "busy": meter.busy, "capacity": meter.capacity}
        info = self._identity.model_copy(update=self._model.status._asdict() | figures)
        signs = {
            "its model has shown no progress": self._model.signs_of_life,
            "it has taken none of the jobs that wait": counter.commits if self.backlog and not attempts else None,
            "it has been unable to commit its results": counter.commits if any(x.ended for x in attempts) else None,
        }
        stall = self._stalls.stall(signs if self._joined and info.state == "ready" else dict.fromkeys(signs))
        if isinstance(fault, SetupError):
            info.state, info.detail = "failed", redact(str(fault))
        elif stopping:
            info.state, info.detail = "stopping", "finishing the jobs in hand"
        elif stall:
            info.state, info.detail = "stalled", stall
        elif info.state == "ready" and not self._joined:
            info.state, info.detail = "loading", "comparing its weights with the other workers'"
        return info

    def _other_weights(self, theirs: str) -> SetupError:
        return SetupError(
            f"other workers serve {self._identity.model} with the weights {theirs}, and this one has "
            f"{self._model.status.weights}; give it their source and revision, give these weights another name in the "
            "catalog, or stop those first"
        )
