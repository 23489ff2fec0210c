"""The claims that a worker holds: room for more, their leases, and their commits."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from redis import RedisError

from framequeue.jobs.errors import JobError, PassingError
from framequeue.store.records import Claim, Ending, Outcome, failure
from framequeue.store.results import delete_result, has_pictures, put_result
from framequeue.tasks.queue import Queue
from framequeue.workers.attempt import Attempt
from framequeue.workers.faults import model_fault
from framequeue.workers.grouping import Grouper

log = logging.getLogger(__name__)

LARGEST_RESULT_IN_REDIS = 64 * 1024


def failed(error: JobError) -> tuple[Ending, bytes]:
    return "retry" if isinstance(error, PassingError) else "failed", failure(error)


def _unfinished(attempt: Attempt, error: Exception) -> tuple[Ending, bytes]:
    return failed(model_fault(error, f"job {attempt.claim.id}: its result could not be finished"))


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


class Ledger:
    def __init__(self, queue: Queue, window: int, committed: Callable[[list[Outcome]], None] = lambda _: None) -> None:
        self.window = window
        self.room = window
        self._bulk = 0  # The cost of the bulk jobs in hand.
        self._queue = queue
        self._committed = committed
        self._changed = threading.Condition()
        self._held: dict[Claim, Attempt] = {}
        self._commits: Grouper[tuple[Attempt, Ending, bytes]] = Grouper(self._commit)
        # In a thread of its own, so that a stalled store holds up only the results that need it.
        self._store_work: Grouper[Callable[[], None]] = Grouper(_call_each)

    @property
    def spare(self) -> int:
        """What live jobs may take beyond the room. Nothing, beside a job that must run alone."""
        with self._changed:
            alone = self._bulk and any(x.cost == self.window and not y.ended for x, y in self._held.items())
            return 0 if alone else min(self._bulk, self.window // 2)

    @property
    def attempts(self) -> list[Attempt]:
        with self._changed:
            return list(self._held.values())

    def hold(self, attempts: list[Attempt]) -> None:
        with self._changed:
            self._held.update((attempt.claim, attempt) for attempt in attempts)
            self.room -= sum(attempt.claim.cost for attempt in attempts)
            self._bulk += sum(attempt.claim.cost for attempt in attempts if not attempt.claim.live)

    def wait_for_room(self, needed: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.room >= needed, seconds)

    def end(self, *endings: tuple[Attempt, Ending, bytes]) -> None:
        """The first ending of an attempt counts. Its room is free at once; its lease runs until the commit."""
        first = []
        with self._changed:
            for attempt, ending, body in endings:
                if not attempt.ended:
                    attempt.ended = True
                    self.room += attempt.claim.cost
                    self._bulk -= 0 if attempt.claim.live else attempt.claim.cost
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
        self.wait_for_room(self.window, patience)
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
        if unused:
            self._store_work.add(*(partial(self._discard, pointer) for pointer in unused))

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

    def _discard(self, pointer: str) -> None:
        with suppress(JobError):
            delete_result(self._queue.blobs, pointer)
