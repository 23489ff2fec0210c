"""Claims jobs, and moves them through the readers to the model."""

import logging
import threading
from collections import deque

from pydantic import ValidationError
from redis import RedisError

from framequeue.catalog import Entry
from framequeue.jobs.errors import JobError, PassingError, explain
from framequeue.models import Unfinished
from framequeue.store.drafts import DraftSender
from framequeue.store.records import Claim, Ending, Outcome, failure
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import model_class
from framequeue.tasks.submission import Spec
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.child import ChildDied
from framequeue.workers.ledger import Ledger, failed
from framequeue.workers.reader import Reader, text_piece
from framequeue.workers.resident import Resident

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self, entry: Entry, queue: Queue, ledger: Ledger, reader: Reader, model: Resident, drafts: DraftSender
    ) -> None:
        self._entry = entry
        self._tasks = model_class(entry).tasks
        self._queue = queue
        self._ledger = ledger
        self._reader = reader
        self._model = model
        self._drafts = drafts
        self._ready: deque[Piece] = deque()
        self._arrived = threading.Condition()
        self._claiming = threading.Lock()
        self._closed = False

    def drain(self) -> None:
        """The Celery task: claims until the queue is empty. It does not wait for the last jobs to finish."""
        while True:
            try:
                with self._claiming:
                    if self._closed:
                        return
                    claimed = self._queue.records.claim(self._entry.name, self._ledger.room, self._ledger.window)
                    self._start(claimed.claims)
            except RedisError as error:
                log.warning("cannot claim; a sweep will wake this worker again: %s", error)
                return
            if claimed.wake_another:
                self._queue.wake([self._entry.name])
            if not claimed.room_needed:
                return
            # Not for ever: a cheaper job may come to the front.
            self._ledger.wait_for_room(claimed.room_needed, self._queue.tick_seconds)

    def stop_claiming(self) -> None:
        with self._claiming:
            self._closed = True

    def _start(self, claims: list[Claim]) -> None:
        attempts = [attempt for claim in claims if (attempt := self._attempt(claim))]
        self._ledger.hold(attempts)
        texts = []
        for attempt in attempts:
            if piece := text_piece(attempt):
                texts.append(piece)
            else:
                threading.Thread(target=self._read, args=[attempt], daemon=True).start()
        self._hand_on(*texts)

    def _attempt(self, claim: Claim) -> Attempt | None:
        try:
            spec = Spec.model_validate_json(claim.spec)
            return Attempt(claim, spec, self._tasks[claim.task].model_validate(spec.params))
        except Exception as error:  # The catalog has changed since the job was checked.
            cause = explain(error, "params") if isinstance(error, ValidationError) else repr(error)
            refusal = JobError("invalid_params", f"this worker's model does not take the job: {cause}")
            self._queue.records.commit([Outcome(claim, *failed(refusal))])
            return None

    def _read(self, attempt: Attempt) -> None:
        try:
            self._reader.read(attempt, self._hand_on)
        except JobError as error:
            self._ledger.end((attempt, *failed(error)))
        except ChildDied as death:
            log.warning("job %s: its decoder %s", attempt.claim.id, death)
            self._ledger.end((attempt, "crashed_decoder", failure(JobError("crashed", f"the decoder {death}"))))
        except Exception as error:
            log.exception("job %s: reading failed", attempt.claim.id)
            self._ledger.end((attempt, *failed(PassingError("worker_error", repr(error)))))

    def _hand_on(self, *pieces: Piece) -> None:
        with self._arrived:
            self._ready.extend(pieces)
            self._arrived.notify()

    def run_batches(self) -> None:
        staying: list[Piece] = []
        while True:
            # A process that dies under unfinished pieces must be noticed by their next step.
            if not staying:
                with self._arrived:
                    self._arrived.wait_for(lambda: self._ready, self._queue.tick_seconds)
                self._model.revive()
            joining = self._take_ready(taken=sum(piece.places for piece in staying))
            if staying or joining:
                staying = [piece for piece in self._step(staying, joining) if not piece.attempt.ended]
            for piece in joining:
                piece.release()

    def _take_ready(self, taken: int) -> list[Piece]:
        """Whatever is ready and fits beside the places already taken. Nothing waits for company."""
        joining: list[Piece] = []
        with self._arrived:
            while self._ready and (not taken or taken + self._ready[0].places <= self._entry.batch_size):
                piece = self._ready.popleft()
                if piece.attempt.ended:
                    piece.release()
                else:
                    joining.append(piece)
                    taken += piece.places
        return joining

    def _step(self, staying: list[Piece], joining: list[Piece]) -> list[Piece]:
        """Ends the attempts that this step completes, and gives the unfinished pieces."""
        try:
            answers = self._model.run(staying, joining)
        except ChildDied as death:
            attempts = {piece.attempt for piece in staying + joining}
            log.warning("the model %s on the jobs %s", death, [attempt.claim.id for attempt in attempts])
            ending: Ending = "crashed_model" if len(attempts) == 1 else "suspected"
            self._ledger.end(*((x, ending, failure(JobError("crashed", f"the model {death}"))) for x in attempts))
            return []
        endings: list[tuple[Attempt, Ending, bytes]] = []
        unfinished = []
        for piece, answer in answers.items():
            attempt = piece.attempt
            if isinstance(answer, Unfinished):
                unfinished.append(piece)
                if answer.text and not piece.part:
                    self._drafts.offer(attempt.claim, answer.text)
            elif isinstance(answer, JobError):
                endings.append((attempt, *failed(answer)))
            else:
                attempt.results[piece.part] = answer
                if attempt.complete:
                    endings.append((attempt, "succeeded", b""))
        if endings:
            self._ledger.end(*endings)
        return unfinished
