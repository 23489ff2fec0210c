"""The claims that a worker holds: room for more, their leases, and their commits."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal

from redis import RedisError

from framequeue.jobs.errors import JobError, PassingError
from framequeue.store.blobs import StoreAway
from framequeue.store.records import NONE_PASSED, Claim, Ending, Outcome, Passed, failure
from framequeue.store.results import delete_result, has_pictures, put_result
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt
from framequeue.workers.faults import model_fault
from framequeue.workers.grouping import Grouper
from framequeue.workers.waits import Waits

log = logging.getLogger(__name__)

LARGEST_RESULT_IN_REDIS = 64 * 1024


def failed(error: JobError) -> tuple[Ending, bytes]:
    if isinstance(error, StoreAway):
        return "postponed", failure(error)
    return "retry" if isinstance(error, PassingError) else "failed", failure(error)


def _unfinished(attempt: Attempt, error: Exception) -> tuple[Ending, bytes]:
    if isinstance(error, StoreAway):
        return failed(error)
    return failed(model_fault(error, f"job {attempt.claim.id}: its result could not be finished"))


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


class Ledger:
    def __init__(
        self, queue: Queue, parts: ThreadGroup, window: int, committed: Callable[[list[Outcome]], None]
    ) -> None:
        self.window = window
        self.room = window
        self._bulk = 0  # The cost of the bulk jobs in hand.
        self._alone = 0  # How many of those in hand must run alone.
        self._waits = Waits(window)
        self._returning_alone: list[Attempt] = []
        self._passed = NONE_PASSED
        self.reopened = threading.Event()  # A claim may now take from a line that the last one passed over.
        self._queue = queue
        self._committed = committed
        self._changed = threading.Condition()
        self._held: dict[Claim, Attempt] = {}
        self._commits: Grouper[tuple[Attempt, Ending, bytes]] = Grouper(self._commit, parts)
        # In a thread of its own, so that a stalled store holds up only the results that need it.
        self._store_work: Grouper[Callable[[], None]] = Grouper(_call_each, parts)

    @property
    def spare(self) -> int:
        """What live jobs may take beyond the room. Nothing, beside a job that must run alone."""
        with self._changed:
            overfull = max(0, self._bulk - self.window)  # With jobs that have come back from waiting for a file.
            return 0 if self._alone else min(self._bulk, self.window // 2) + overfull

    @property
    def attempts(self) -> list[Attempt]:
        with self._changed:
            return list(self._held.values())

    def hold(self, attempts: list[Attempt]) -> None:
        with self._changed:
            for attempt in attempts:
                self._held[attempt.claim] = attempt
                self._occupy(attempt.claim, 1)

    def _occupy(self, claim: Claim, times: Literal[1, -1]) -> None:
        self.room -= times * claim.cost
        self._bulk += 0 if claim.live else times * claim.cost
        self._alone += times if claim.cost == self.window else 0

    def wait_for_room(self, needed: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.room >= needed, seconds)

    def wait_until_idle(self, seconds: float) -> bool:
        """Whether the work on every job in hand has ended."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.room == self.window and all(x.ended for x in self._waits.aside), seconds
            )

    @contextmanager
    def waiting(self, attempt: Attempt) -> Iterator[None]:
        """Around whatever may wait for one of the job's files."""
        with self._changed:
            self._waits.begin(attempt)
        try:
            yield
        finally:
            self._stop_waiting(attempt)

    def _stop_waiting(self, attempt: Attempt) -> None:
        """A job that was set aside takes its room back at once, which stops the claims until there is room again."""
        with self._changed:
            if not self._waits.finish(attempt):
                return
            if self._passed != NONE_PASSED:
                self.reopened.set()
            if attempt.ended:
                return
            self._occupy(attempt.claim, 1)
            if attempt.claim.cost == self.window:  # The others go first, and those like it in turn.
                line = self._returning_alone
                line.append(attempt)
                self._changed.wait_for(lambda: attempt.ended or self._is_free_for(attempt))
                line.remove(attempt)
                self._changed.notify_all()

    def _is_free_for(self, attempt: Attempt) -> bool:
        first, *others = (x for x in self._returning_alone if not x.ended)
        return first is attempt and self.room + self.window * len(others) >= 0

    def set_aside(self) -> Passed:
        """Takes the room of the jobs that have waited too long for a file. Gives what a claim must pass over."""
        with self._changed:
            for attempt in self._waits.set_aside():
                if not attempt.ended:
                    self._occupy(attempt.claim, -1)
                    self._changed.notify_all()
            self._passed = self._waits.passed()
            return self._passed

    def end(self, *endings: tuple[Attempt, Ending, bytes]) -> None:
        """The first ending of an attempt counts. Its room is free at once; its lease runs until the commit."""
        first = []
        with self._changed:
            for attempt, ending, body in endings:
                if not attempt.ended:
                    attempt.ended = True
                    if attempt not in self._waits.aside:
                        self._occupy(attempt.claim, -1)
                    first.append((attempt, ending, body))
            self._commits.add(*first)
            self._changed.notify_all()

    def renew(self) -> None:
        with self._changed:
            held = dict(self._held)
        if held:
            # The commit of a lost claim is fenced off, so this only stops the work on it.
            self.end(*((held[claim], "released", b"") for claim in self._queue.records.renew(list(held))))

    def hand_back(self, patience: float) -> None:
        """Lets the jobs in hand finish for a while, and returns the rest to the queue at no cost to them."""
        self.wait_until_idle(patience)
        with self._changed:
            self.end(*((attempt, "released", b"") for attempt in self._held.values()))
            self._changed.wait_for(lambda: not self._held, patience)

    def _commit(self, group: list[tuple[Attempt, Ending, bytes]]) -> None:
        outcomes = [
            Outcome(attempt.claim, *ready, attempt.timings)
            for attempt, ending, body in group
            if (ready := self._succeed(attempt) if ending == "succeeded" else (ending, body))
        ]
        if not outcomes:
            return
        while True:
            try:
                unused = self._queue.records.commit(outcomes)
                break
            except RedisError as error:
                log.warning("cannot commit %d jobs yet: %s", len(outcomes), error)
                time.sleep(self._queue.tick_seconds)
        with self._changed:
            for outcome in outcomes:
                del self._held[outcome.claim]
            self._changed.notify_all()
        self._committed(outcomes)
        for outcome in outcomes if unused else ():
            if outcome.ending == "stored" and outcome.body.decode() in unused:
                self._store_work.add(partial(self._discard, outcome))

    def _succeed(self, attempt: Attempt) -> tuple[Ending, bytes] | None:
        """None for a result that goes to the store first. It takes room meanwhile, so that they cannot pile up."""
        try:
            outcome, pictures = attempt.outcome()
        except Exception as error:
            return _unfinished(attempt, error)
        if len(outcome) <= LARGEST_RESULT_IN_REDIS and not any(map(has_pictures, attempt.results.values())):
            return "succeeded", outcome
        with self._changed:
            self.room -= attempt.claim.cost
        self._store_work.add(partial(self._store, attempt, outcome, pictures))
        return None

    def _store(self, attempt: Attempt, outcome: bytes, pictures: list[bytes]) -> None:
        claim = attempt.claim
        try:
            pointer = put_result(self._queue.blobs, claim.id, claim.token, outcome, pictures)
            self._commits.add((attempt, "stored", pointer.encode()))
        except Exception as error:
            self._commits.add((attempt, *_unfinished(attempt, error)))
        with self._changed:
            self.room += claim.cost
            self._changed.notify_all()

    def _discard(self, outcome: Outcome) -> None:
        """Unless this commit was a repeat, and the job has moved to the archive since the first."""
        with suppress(JobError, RedisError):  # Then it goes with the other strays.
            record = self._queue.jobs.stored(outcome.claim.key, outcome.claim.id) or {}
            if record.get("pointer") != outcome.body:
                delete_result(self._queue.blobs, outcome.body.decode())
