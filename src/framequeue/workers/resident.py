"""The worker's handle on its model's process."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.jobs.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.workers.attempt import Piece
from framequeue.workers.child import MODEL_PROCESS, Child, ChildDied
from framequeue.workers.pieces import Answer, Loaded

log = logging.getLogger(__name__)


class Resident:
    """Keeps `info`, which the worker announces, up to date."""

    def __init__(self, entry: Entry, settings: Settings, info: WorkerInfo, child: Child) -> None:
        self._entry = entry
        self._settings = settings
        self._info = info
        self._child = child
        self._step_began: float | None = None
        self.signs_of_life = 0

    @property
    def weights(self) -> str:
        return self._info.weights

    @property
    def busy_seconds(self) -> float:
        began = self._step_began
        return self._info.model_seconds + (time.perf_counter() - began if began else 0)

    def load(self) -> Loaded:
        self._info.state = "loading"
        try:
            loaded: Loaded = self._child.call("load", self._entry, self._settings, silence=None, report=self._step)
        except ChildDied as death:
            raise SetupError(f"{self._entry.name} {death} while loading; is there enough memory?") from None
        self._info.weights, self._info.facts, self._info.state = loaded.weights, loaded.facts, "ready"
        self._step("ready")
        return loaded

    def _step(self, step: str) -> None:
        if step not in ("running", self._info.detail):
            log.info("%s: %s", self._entry.name, step)
            self._info.detail = step

    def _heard(self, step: str = "") -> None:
        self.signs_of_life += 1

    def revive(self) -> None:
        self._heard()
        if not self._child.alive:
            self._child.close()
            self._step("restarting its process")
            self._child = Child(MODEL_PROCESS)
            self.load()

    def run(self, staying: list[Piece], joining: list[Piece], meanwhile: Callable[[], None]) -> dict[Piece, Answer]:
        """One step of the model. It forgets an unfinished piece that is not among `staying`."""
        self._step_began = began = time.perf_counter()
        try:
            answers: dict[int, Answer] = self._child.call(
                "run",
                [id(piece) for piece in staying],
                {id(piece): piece.work for piece in joining},
                files=[piece.memory for piece in joining if piece.memory],
                silence=self._settings.model_timeout,
                report=self._heard,
                meanwhile=meanwhile,
            )
        finally:
            self._step_began = None
        self._heard()
        seconds = time.perf_counter() - began
        batch = staying + joining
        for attempt in {piece.attempt for piece in batch}:
            attempt.spent("model", seconds)
        places = sum(piece.places for piece in batch)
        for piece in batch:
            if piece.attempt.claim.in_batch:  # For its report, which adds these up.
                piece.attempt.spent("model_share", seconds * piece.places / places)
        kinds = Counter("text" if isinstance(x, str) else x.kind for piece in joining for x in piece.inputs)
        self._info.items = dict(kinds + Counter(self._info.items))
        self._info.batches += 1
        bound, sizes = 1 << (places - 1).bit_length(), self._info.batch_sizes
        self._info.batch_sizes = sizes | {bound: sizes.get(bound, 0) + 1}
        self._info.places += places
        self._info.model_seconds += seconds
        return {piece: answers[id(piece)] for piece in batch}
