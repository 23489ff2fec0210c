"""Claims jobs, and moves them through the readers to the model."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial

from pydantic import ValidationError
from redis import RedisError

from framequeue.catalog import Entry
from framequeue.jobs.errors import JobError, PassingError, explain
from framequeue.jobs.workers import hardware_of
from framequeue.models import Unfinished
from framequeue.store.drafts import DraftSender
from framequeue.store.records import NONE_PASSED, Claim, Claimed, Ending, Outcome, Passed, failure
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import model_class
from framequeue.tasks.submission import Spec
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.checkpoints import Checkpoints
from framequeue.workers.child import ChildDied
from framequeue.workers.ledger import Ledger, failed
from framequeue.workers.reader import Reader, text_piece
from framequeue.workers.ready import Ready
from framequeue.workers.resident import Resident
from framequeue.workers.threads import Threads
from framequeue.workers.waits import PATIENCE_SECONDS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
TURN_TICKS = 30  # How long a batch's video may keep its place while other work is due first.


class Pipeline:
    def __init__(
        self,
        entry: Entry,
        queue: Queue,
        ledger: Ledger,
        reader: Reader,
        model: Resident,
        drafts: DraftSender,
        parts: ThreadGroup,
    ) -> None:
        self._entry = entry
        self._tasks = model_class(entry).tasks
        self._queue = queue
        self._ledger = ledger
        self._reader = reader
        self._model = model
        self._drafts = drafts
        self._ready = Ready(entry.batch_size)
        self._readers = Threads()
        self._checkpoints = Checkpoints(queue.records, TURN_TICKS * queue.tick_seconds, parts)
        self._endings: list[tuple[Attempt, Ending, bytes]] = []
        self._used: list[Piece] = []
        self._draining = threading.Lock()
        self._claiming = threading.Lock()
        self._closed = False
        self._in_doubt = False  # Whether the last claim had no reply.

    def drain(self) -> None:
        """The Celery task: claims until the queue is empty. It does not wait for the last jobs to finish."""
        with self._draining:
            self._claim_all()

    def _claim_all(self) -> None:
        ledger = self._ledger
        while True:
            try:
                with self._claiming:
                    if self._closed:
                        return
                    passed = ledger.set_aside()
                    claimed = self._claim(ledger.room, ledger.spare, passed)
            except RedisError as error:  # It may have taken jobs all the same, which only the next claim can tell.
                log.warning("cannot claim yet: %s", error)
                time.sleep(self._queue.tick_seconds / 4)
                continue
            self._queue.wake(claimed.wake_another)
            if not claimed.room_needed:
                return
            # Not for ever: a cheaper job may come to the front, or a live one that can use the spare room,
            # and a job that waits for a file may have to give its room up.
            if ledger.spare:  # Bulk work is claimed in gulps, since each claim costs a sync.
                ledger.wait_for_room(max(claimed.room_needed, ledger.window // 4), POLL_SECONDS)
            else:
                ledger.wait_for_room(claimed.room_needed, PATIENCE_SECONDS)

    def _claim(self, room: int, spare: int, passed: Passed = NONE_PASSED) -> Claimed:
        entry, self._in_doubt = self._entry, True
        claimed = self._queue.records.claim(
            entry.name, room, self._ledger.window, spare, hardware_of(entry.device), self._model.weights, passed
        )
        self._in_doubt = False
        self._start(claimed.claims)
        return claimed

    def stop_claiming(self) -> None:
        with self._claiming, suppress(RedisError):
            self._closed = True
            if self._in_doubt:
                self._claim(0, 0)

    def _start(self, claims: list[Claim]) -> None:
        attempts = [attempt for claim in claims if (attempt := self._attempt(claim))]
        self._ledger.hold(attempts)
        texts = []
        for attempt in attempts:
            if piece := text_piece(attempt):
                texts.append(piece)
            else:
                self._readers.run(partial(self._read, attempt))
        self._ready.add(*texts)

    def _attempt(self, claim: Claim) -> Attempt | None:
        try:
            spec = Spec.model_validate_json(claim.spec)
            return Attempt(claim, spec, self._tasks[claim.task].model_validate(spec.params))
        except Exception as error:  # The catalog has changed since the job was checked.
            cause = explain(error, "params") if isinstance(error, ValidationError) else repr(error)
            refusal = JobError("invalid_params", f"this worker's model does not take the job: {cause}")
            with suppress(RedisError):  # The claim's other jobs must still start.
                self._queue.records.commit([Outcome(claim, *failed(refusal))])
            return None

    def _read(self, attempt: Attempt) -> None:
        try:
            self._checkpoints.restore(attempt)
            if not self._reader.read(attempt, self._ready.add):
                while attempt.unsaved and not attempt.ended:
                    time.sleep(POLL_SECONDS)
                self._ledger.end((attempt, "released", b""))
            elif attempt.complete:
                self._ledger.end((attempt, "succeeded", b""))
        except JobError as error:
            self._ledger.end((attempt, *failed(error)))
        except ChildDied as death:
            log.warning("job %s: its decoder %s", attempt.claim.id, death)
            self._ledger.end((attempt, "crashed_decoder", failure(JobError("crashed", f"the decoder {death}"))))
        except Exception as error:
            log.exception("job %s: reading failed", attempt.claim.id)
            self._ledger.end((attempt, *failed(PassingError("worker_error", repr(error)))))

    def run_batches(self) -> None:
        staying: list[Piece] = []
        while True:
            # A process that dies under unfinished pieces must be noticed by their next step.
            if not staying:
                if not self._ready.due:
                    self._clear_up()
                    self._ready.wait(self._queue.tick_seconds)
                self._model.revive()
            joining = self._ready.take(sum(piece.places for piece in staying))
            if staying or joining:
                staying = [piece for piece in self._step(staying, joining) if not piece.attempt.ended]
            self._used += joining

    def _clear_up(self) -> None:
        """After a step. If there is a next one this waits until it has begun, so that a GPU does not stand idle."""
        if self._endings:
            self._ledger.end(*self._endings)
        for piece in self._used:
            piece.release()
        self._endings, self._used = [], []

    def _step(self, staying: list[Piece], joining: list[Piece]) -> list[Piece]:
        """Notes the attempts that this step ends, and gives the unfinished pieces."""
        try:
            answers = self._model.run(staying, joining, meanwhile=self._clear_up)
        except ChildDied as death:
            attempts = {piece.attempt for piece in staying + joining}
            for attempt in attempts:
                log.warning("job %s: the model %s", attempt.claim.id, death)
            ending: Ending = "crashed_model" if len(attempts) == 1 else "suspected"
            self._ledger.end(*((x, ending, failure(JobError("crashed", f"the model {death}"))) for x in attempts))
            return []
        unfinished = []
        for piece, answer in answers.items():
            attempt = piece.attempt
            if isinstance(answer, Unfinished):
                unfinished.append(piece)
                if answer.text and not piece.part:
                    self._drafts.offer(attempt.claim, answer.text)
            elif isinstance(answer, JobError):
                self._endings.append((attempt, *failed(answer)))
            else:
                attempt.results[piece.part] = answer
                if attempt.complete:
                    self._endings.append((attempt, "succeeded", b""))
                else:
                    self._checkpoints.add(piece)
        return unfinished
