"""Writes the conclusions of attempts to Redis, and large results to the store."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from framequeue.schema.errors import JobError
from framequeue.state.claims import Claim, Outcome, commit
from framequeue.state.errors import RedisError
from framequeue.storage.driver import StoreUnavailable
from framequeue.storage.results import delete_result, has_pictures, put_result
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Assembly, Attempt, Conclusion
from framequeue.workers.group_commit import GroupCommit
from framequeue.workers.model_errors import model_fault
from framequeue.workers.room import Room

log = logging.getLogger(__name__)

LARGEST_RESULT_IN_REDIS = 64 * 1024


def _unfinished(attempt: Attempt, error: Exception) -> Conclusion:
    if not isinstance(error, StoreUnavailable):
        error = model_fault(error, f"job {attempt.claim.id}: its result could not be finished")
    return Conclusion.failed(attempt, error)


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


class Committer:
    """Tries until Redis answers, and then calls `committed`, always from the same thread."""

    def __init__(
        self, queue: Queue, room: Room, threads: ThreadGroup, committed: Callable[[list[Outcome]], None]
    ) -> None:
        self._queue = queue
        self._room = room
        self._committed = committed
        self._commits: GroupCommit[Conclusion] = GroupCommit(self._commit, threads)
        # In a thread of its own, so that a stalled store holds up only the results that need it.
        self._store_work: GroupCommit[Callable[[], None]] = GroupCommit(_call_each, threads)

    def add(self, conclusions: list[Conclusion]) -> None:
        self._commits.add(*conclusions)

    def _commit(self, group: list[Conclusion]) -> None:
        ready = filter(None, (self._with_body(x.assembly) if x.assembly else x for x in group))
        outcomes = [Outcome(x.attempt.claim, x.ending, x.body, x.attempt.timings.totals()) for x in ready]
        if not outcomes:
            return
        while True:
            try:
                unused = self._queue.state.run(commit(outcomes))
                break
            except RedisError as error:
                log.warning("cannot commit %d jobs yet: %s", len(outcomes), error)
                time.sleep(self._queue.tick_seconds)
        self._committed(outcomes)
        for outcome in outcomes if unused else ():
            if outcome.ending == "stored" and outcome.body.decode() in unused:
                self._store_work.add(partial(self._discard, outcome.claim, outcome.body.decode()))

    def _with_body(self, assembly: Assembly) -> Conclusion | None:
        """None for a result that goes to the store first. It takes room meanwhile, so that they cannot pile up."""
        attempt = assembly.attempt
        try:
            outcome, pictures = assembly.outcome()
        except Exception as error:
            return _unfinished(attempt, error)
        if len(outcome) <= LARGEST_RESULT_IN_REDIS and not any(map(has_pictures, assembly.results.values())):
            return Conclusion(attempt, "succeeded", outcome)
        self._room.reserve(attempt.claim.cost)
        self._store_work.add(partial(self._store, attempt, outcome, pictures))
        return None

    def _store(self, attempt: Attempt, outcome: bytes, pictures: list[bytes]) -> None:
        claim = attempt.claim
        try:
            pointer = put_result(self._queue.blobs, claim.id, claim.token, outcome, pictures)
            self._commits.add(Conclusion(attempt, "stored", pointer.encode()))
        except Exception as error:
            self._commits.add(_unfinished(attempt, error))
        self._room.reserve(-claim.cost)

    def _discard(self, claim: Claim, pointer: str) -> None:
        """Unless this commit was a repeat, and the job has moved to the archive since the first."""
        with suppress(JobError, RedisError):  # Then retention finds it unused.
            record = self._queue.archive.find(claim.key, claim.id)
            if not record or record.pointer != pointer:
                delete_result(self._queue.blobs, pointer)
