"""Tells the fleet, and the container's health check, how a worker stands."""

import threading
import time
from contextlib import suppress

from redis import RedisError

from framequeue.jobs.errors import SetupError
from framequeue.jobs.workers import WorkerInfo
from framequeue.pulse import Pulse
from framequeue.settings import Settings
from framequeue.tasks.queue import Queue
from framequeue.workers.ledger import Ledger
from framequeue.workers.meter import Meter
from framequeue.workers.resident import Resident
from framequeue.workers.watch import Watch


class Announcer:
    def __init__(
        self, info: WorkerInfo, settings: Settings, queue: Queue, ledger: Ledger, model: Resident, meter: Meter
    ) -> None:
        self._info = info
        self._queue = queue
        self._ledger = ledger
        self._model = model
        self._meter = meter
        self._lease_seconds = settings.lease_seconds
        self._watch = Watch(settings.stall_seconds)
        self._pulse = Pulse(settings, f"{info.model} on {info.device}", settings.lease_seconds)
        self._joined = False
        self.backlog = 0  # The jobs that waited for this worker at its last announcement.
        self._announcing = threading.Lock()

    def join(self) -> None:
        """Returns once the loaded weights may serve the model. A holder of others that has died lapses in a lease."""
        refused_since = None
        while True:
            with suppress(RedisError), self._announcing:
                standing = self._queue.fleet.announce(self._view(stopping=False))
                if standing.weights == self._info.weights:
                    self._joined = True
                    return
                refused_since = refused_since or time.monotonic()
                if time.monotonic() - refused_since > self._lease_seconds:
                    raise self._clash(standing.weights)
            time.sleep(self._queue.tick_seconds)

    def announce(self, *, stopping: bool, stopped: bool) -> None:
        """Raises if other weights have taken the model over, as they may while this worker is frozen or cut off."""
        with self._announcing:
            view = self._view(stopping)
            # A failure stays on show for a while, so that the jobs that wait can say why.
            weights, self.backlog = self._queue.fleet.announce(view, leaving=stopped and view.state != "failed")
        if view.state == "ready":
            if weights != view.weights:
                raise self._clash(weights)
            self._pulse.beat()

    def _view(self, stopping: bool) -> WorkerInfo:
        attempts, commits = self._ledger.attempts, self._meter.commits
        self._meter.sample(len(attempts), self._model.busy_seconds)
        view = self._info.model_copy()
        working = self._joined and view.state == "ready"
        signs = {
            "its model has shown no progress": self._model.signs_of_life,
            "it has taken none of the jobs that wait": commits if self.backlog and not attempts else None,
            "it has been unable to commit its results": commits if any(x.ended for x in attempts) else None,
        }
        stall = self._watch.stall(signs if working else dict.fromkeys(signs))
        if stopping and view.state != "failed":
            view.state, view.detail = "stopping", "finishing the jobs in hand"
        elif stall:
            view.state, view.detail = "stalled", stall
        elif view.state == "ready" and not self._joined:
            view.state, view.detail = "loading", "comparing its weights with the other workers'"
        return view

    def _clash(self, theirs: str) -> SetupError:
        return SetupError(
            f"other workers serve {self._info.model} with the weights {theirs}, and this one has {self._info.weights}; "
            "give it their source and revision, give these weights another name in the catalog, or stop those first"
        )
