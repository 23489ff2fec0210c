"""The worker's handle on its model's process."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from framequeue.catalog import Entry
from framequeue.sandbox.child import Child, ChildDied
from framequeue.schema.errors import SetupError
from framequeue.schema.workers import WorkerState
from framequeue.settings import Settings
from framequeue.workers import MODEL_PROCESS
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.messages import Answer, LoadedModel

log = logging.getLogger(__name__)


class ModelStatus(NamedTuple):
    """The fields of `WorkerInfo` that describe the model."""

    state: WorkerState = "loading"
    detail: str = "starting"
    weights: str = ""
    facts: Mapping[str, Any] = {}
    items: Mapping[str, int] = {}
    batches: int = 0
    batch_sizes: Mapping[int, int] = {}
    places: int = 0
    model_seconds: float = 0


class ModelHandle:
    """Only the step loop's thread calls it. Others may read `status`, which is replaced and never changed."""

    def __init__(self, entry: Entry, settings: Settings, child: Child) -> None:
        self._entry = entry
        self._settings = settings
        self._child = child
        self._step_began: float | None = None
        self.status = ModelStatus()
        self.signs_of_life = 0

    @property
    def busy_seconds(self) -> float:
        """The time spent in the model, including a step that is under way."""
        began = self._step_began
        return self.status.model_seconds + (time.perf_counter() - began if began else 0)

    def load(self) -> LoadedModel:
        self.status = self.status._replace(state="loading")
        try:
            loaded: LoadedModel = self._child.call("load", self._entry, self._settings, silence=None, report=self._show)
        except ChildDied as death:
            raise SetupError(f"{self._entry.name} {death} while loading; is there enough memory?") from None
        self.status = self.status._replace(state="ready", weights=loaded.weights, facts=loaded.facts)
        self._show("ready")
        return loaded

    def _show(self, detail: str) -> None:
        if detail not in ("running", self.status.detail):
            log.info("%s: %s", self._entry.name, detail)
            self.status = self.status._replace(detail=detail)

    def _heard(self, detail: str = "") -> None:
        self.signs_of_life += 1

    def revive(self) -> None:
        """Starts and loads the process again if it has ended."""
        self._heard()
        if not self._child.alive:
            self._child.close()
            self._show("restarting its process")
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
        self._count(staying + joining, joining, time.perf_counter() - began)
        return {piece: answers[id(piece)] for piece in staying + joining}

    def _count(self, pieces: list[Piece], joining: list[Piece], seconds: float) -> None:
        by_attempt: Counter[Attempt] = Counter()
        for piece in pieces:
            by_attempt[piece.attempt] += piece.places
        places, status = by_attempt.total(), self.status
        for attempt, own in by_attempt.items():  # A batch's report adds the shares up.
            attempt.timings.add(
                model=seconds, **{"model_share": seconds * own / places} if attempt.claim.in_batch else {}
            )
        kinds = Counter("text" if isinstance(x, str) else x.kind for piece in joining for x in piece.inputs)
        self.status = status._replace(
            items=dict(kinds + Counter(status.items)),
            batches=status.batches + 1,
            batch_sizes=dict(Counter(status.batch_sizes) + Counter([1 << (places - 1).bit_length()])),
            places=status.places + places,
            model_seconds=status.model_seconds + seconds,
        )
