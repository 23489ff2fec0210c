"""Claims jobs while there is room, and reads each into pieces for the step loop."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from framequeue.catalog import Entry
from framequeue.sandbox.child import ChildDied
from framequeue.schema.errors import JobError, TransientError, explain
from framequeue.schema.request import Spec
from framequeue.schema.workers import hardware_of
from framequeue.state.claims import NONE_SKIPPED, Claim, Claimed, Claimer, Outcome, Skipped, commit
from framequeue.state.encoding import encode_failure
from framequeue.state.errors import RedisError
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import model_class
from framequeue.threads import in_background
from framequeue.workers.attempt import Attempt, Conclusion
from framequeue.workers.checkpoints import Checkpoints
from framequeue.workers.claims import Claims
from framequeue.workers.model_handle import ModelHandle
from framequeue.workers.reading.reader import Reader, text_piece
from framequeue.workers.room import Room
from framequeue.workers.slow_inputs import PATIENCE_SECONDS
from framequeue.workers.step_queue import StepQueue

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


@dataclass(eq=False)
class Pipeline:
    _entry: Entry
    _queue: Queue
    _room: Room
    _claims: Claims
    _reader: Reader
    _checkpoints: Checkpoints
    _model: ModelHandle

    def __post_init__(self) -> None:
        self._tasks = model_class(self._entry).tasks
        self.pieces = StepQueue(self._entry.batch_size)
        self._claimer = Claimer(self._queue.state, self._entry.name, hardware_of(self._entry.device))
        self._draining = threading.Lock()
        self._claiming = threading.Lock()
        self._closed = False

    def drain(self) -> None:
        """The Celery task: claims until the queue is empty. It does not wait for the last jobs to finish."""
        with self._draining:
            while needed := self._claim_once():
                # Not for ever: a cheaper job may come to the front, or a live one that can use the spare room,
                # and a job that waits for a file may have to give its room up.
                if self._room.spare:  # Bulk work is claimed many jobs at a time, since each claim costs a sync.
                    self._room.wait_for(max(needed, self._room.window // 4), POLL_SECONDS)
                else:
                    self._room.wait_for(needed, PATIENCE_SECONDS)

    def stop_claiming(self) -> None:
        with self._claiming, suppress(RedisError):
            self._closed = True
            if self._claimer.in_doubt:
                self._claim(0, 0)

    def _claim_once(self) -> int:
        """Returns the room that the next job needs, or 0 if there is none."""
        while True:
            try:
                with self._claiming:
                    if self._closed:
                        return 0
                    skipped = self._room.set_aside()
                    claimed = self._claim(self._room.free, self._room.spare, skipped)
            except RedisError as error:  # It may have taken jobs all the same, which only the next claim can tell.
                log.warning("cannot claim yet: %s", error)
                time.sleep(self._queue.tick_seconds / 4)
                continue
            self._queue.wake(claimed.asleep)
            return claimed.room_needed

    def _claim(self, room: int, spare: int, skipped: Skipped = NONE_SKIPPED) -> Claimed:
        claimed = self._claimer.claim(room, self._room.window, spare, self._model.status.weights, skipped)
        attempts = [attempt for claim in claimed.claims if (attempt := self._attempt(claim))]
        self._claims.add(attempts)
        texts = []
        for attempt in attempts:
            if piece := text_piece(attempt):
                texts.append(piece)
            else:
                in_background(self._read, attempt)
        self.pieces.add(*texts)
        return claimed

    def _attempt(self, claim: Claim) -> Attempt | None:
        try:
            spec = Spec.model_validate_json(claim.spec)
            params_class = self._tasks[claim.task]
            # A batch names these in its jobs, unless it queued them before they changed.
            earlier = params_class.earlier_defaults if claim.in_batch else {}
            return Attempt(claim, spec, params_class.model_validate({**earlier, **spec.params}))
        except Exception as error:  # The catalog has changed since the job was checked.
            cause = explain(error, "params") if isinstance(error, ValidationError) else repr(error)
            refusal = JobError("invalid_params", f"this worker's model does not take the job: {cause}")
            with suppress(RedisError):  # The claim's other jobs must still start.
                self._queue.state.run(commit([Outcome(claim, "failed", encode_failure(refusal))]))
            return None

    def _read(self, attempt: Attempt) -> None:
        """Never raises: a fault ends the attempt."""
        try:
            self._queue_pieces(attempt)
        except JobError as error:
            self._claims.end(Conclusion.failed(attempt, error))
        except ChildDied as death:
            log.warning("job %s: its decoder %s", attempt.claim.id, death)
            body = encode_failure(JobError("crashed", f"the decoder {death}"))
            self._claims.end(Conclusion(attempt, "crashed_decoder", body))
        except Exception as error:
            log.exception("job %s: reading failed", attempt.claim.id)
            self._claims.end(Conclusion.failed(attempt, TransientError("worker_error", repr(error))))

    def _queue_pieces(self, attempt: Attempt) -> None:
        queued, is_cut_short, before = 0, False, None
        with self._reader.read(attempt, self._checkpoints.restore(attempt)) as (assembly, pieces):
            if assembly.complete:  # From its checkpoints alone.
                self._claims.end(Conclusion.succeeded(assembly))
            for piece in pieces:
                self.pieces.add(piece)
                if before:
                    before.wait()  # So a video of any length has two segments waiting at most.
                queued, before = queued + 1, piece.done
                if is_cut_short := attempt.ended or self._checkpoints.must_give_way(attempt):
                    break
        if is_cut_short:
            while self._checkpoints.saved_count(attempt) < queued and not attempt.ended:
                time.sleep(POLL_SECONDS)
            self._claims.end(Conclusion(attempt, "released"))
