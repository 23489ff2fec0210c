"""The loop that runs the model, one step at a time."""

import logging

from framequeue.models import Unfinished
from framequeue.sandbox.child import ChildDied
from framequeue.schema.errors import JobError
from framequeue.state.channels import DraftSender
from framequeue.state.claims import Ending
from framequeue.state.encoding import encode_failure
from framequeue.workers.attempt import Conclusion, Piece
from framequeue.workers.checkpoints import Checkpoints
from framequeue.workers.claims import Claims
from framequeue.workers.model_handle import ModelHandle
from framequeue.workers.step_queue import StepQueue

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self, model: ModelHandle, waiting: StepQueue, claims: Claims, checkpoints: Checkpoints, drafts: DraftSender
    ) -> None:
        self._model = model
        self._waiting = waiting
        self._claims = claims
        self._checkpoints = checkpoints
        self._drafts = drafts
        self._conclusions: list[Conclusion] = []
        self._used: list[Piece] = []

    def run(self, tick_seconds: float) -> None:
        """Never returns. While it is idle, it checks the model's process at every tick."""
        staying: list[Piece] = []
        while True:
            # A process that dies under unfinished pieces must be noticed by their next step.
            if not staying:
                if not self._waiting.due:
                    self._clear_up()
                    self._waiting.wait(tick_seconds)
                self._model.revive()
            joining = self._waiting.take(sum(piece.places for piece in staying))
            if staying or joining:
                staying = [piece for piece in self._step(staying, joining) if not piece.attempt.ended]
            self._used += joining

    def _clear_up(self) -> None:
        """After a step. If there is a next one this waits until it has begun, so that a GPU does not stand idle."""
        if self._conclusions:
            self._claims.end(*self._conclusions)
        for piece in self._used:
            piece.release()
        self._conclusions, self._used = [], []

    def _step(self, staying: list[Piece], joining: list[Piece]) -> list[Piece]:
        """Notes the attempts that this step ends, and returns the unfinished pieces."""
        try:
            answers = self._model.run(staying, joining, meanwhile=self._clear_up)
        except ChildDied as death:
            attempts = {piece.attempt for piece in staying + joining}
            for attempt in attempts:
                log.warning("job %s: the model %s", attempt.claim.id, death)
            ending: Ending = "crashed_model" if len(attempts) == 1 else "suspected"
            body = encode_failure(JobError("crashed", f"the model {death}"))
            self._claims.end(*(Conclusion(attempt, ending, body) for attempt in attempts))
            return []
        unfinished = []
        for piece, answer in answers.items():
            if isinstance(answer, Unfinished):
                unfinished.append(piece)
                if answer.text and not piece.part:
                    self._drafts.offer(piece.attempt.claim, answer.text)
            elif isinstance(answer, JobError):
                self._conclusions.append(Conclusion.failed(piece.attempt, answer))
            else:
                piece.assembly.results[piece.part] = answer
                if piece.assembly.complete:
                    self._conclusions.append(Conclusion.succeeded(piece.assembly))
                else:
                    self._checkpoints.add(piece)
        return unfinished
