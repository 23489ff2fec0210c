"""The worker's handle on its model's process."""

import logging
import time
from collections import Counter

from framequeue.catalog import Entry
from framequeue.jobs.errors import JobError, SetupError
from framequeue.jobs.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.workers.attempt import Piece
from framequeue.workers.child import Child, ChildDied
from framequeue.workers.pieces import Loaded

log = logging.getLogger(__name__)

MODULE = "framequeue.workers.model_process"


class Resident:
    """Keeps `info`, which the worker announces, up to date."""

    def __init__(self, entry: Entry, settings: Settings, info: WorkerInfo) -> None:
        self._entry = entry
        self._settings = settings
        self._info = info
        self._child = Child(MODULE)

    def load(self) -> Loaded:
        self._info.state = "loading"
        try:
            loaded: Loaded = self._child.call("load", self._entry, self._settings, silence=None, report=self._step)
        except ChildDied as death:
            raise SetupError(f"{self._entry.name} {death} while loading; is there enough memory?") from None
        self._info.facts, self._info.state = loaded.facts, "ready"
        self._step("ready")
        return loaded

    def _step(self, step: str) -> None:
        if step not in ("running", self._info.detail):
            log.info("%s: %s", self._entry.name, step)
            self._info.detail = step

    def revive(self) -> None:
        if not self._child.alive:
            self._child.close()
            self._step("restarting its process")
            self._child = Child(MODULE)
            self.load()

    def run(self, batch: list[Piece]) -> list[bytes | JobError]:
        began = time.perf_counter()
        answers: list[bytes | JobError] = self._child.call(
            "run",
            [piece.work for piece in batch],
            files=[piece.memory for piece in batch if piece.memory],
            silence=self._settings.model_timeout,
        )
        seconds = time.perf_counter() - began
        for attempt in {piece.attempt for piece in batch}:
            attempt.spent("model", seconds)
        kinds = Counter("text" if isinstance(x, str) else x.kind for piece in batch for x in piece.inputs)
        self._info.items = dict(kinds + Counter(self._info.items))
        self._info.batches += 1
        self._info.model_seconds += seconds
        return answers
