"""The claims that a worker holds, from the claim to the commit."""

import threading
from collections.abc import Callable

from framequeue.state.claims import Claim, Outcome, renew
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt, Conclusion
from framequeue.workers.committer import Committer
from framequeue.workers.room import Room


class Claims:
    """Any thread may call it. An attempt's room is free as soon as it ends, and its lease runs until its commit."""

    def __init__(
        self, queue: Queue, room: Room, threads: ThreadGroup, committed: Callable[[list[Outcome]], None]
    ) -> None:
        self._state = queue.state
        self._room = room
        self._committed = committed
        self._committer = Committer(queue, room, threads, self._forget)
        self._held: dict[Claim, Attempt] = {}
        self._changed = threading.Condition()

    @property
    def attempts(self) -> list[Attempt]:
        with self._changed:
            return list(self._held.values())

    def add(self, attempts: list[Attempt]) -> None:
        with self._changed:
            self._room.admit(attempts)
            self._held.update((attempt.claim, attempt) for attempt in attempts)

    def end(self, *conclusions: Conclusion) -> None:
        self._committer.add(self._room.end(conclusions))

    def renew(self) -> None:
        if held := {attempt.claim: attempt for attempt in self.attempts}:
            # Redis ignores the commit of a lost claim, so this only stops the work on it.
            self.end(*(Conclusion(held[claim], "released") for claim in self._state.run(renew(list(held)))))

    def hand_back(self, patience: float) -> None:
        """Lets the jobs in hand finish for a while, and returns the rest to the queue at no cost to them."""
        self._room.wait_until_idle(patience)
        self.end(*(Conclusion(attempt, "released") for attempt in self.attempts))
        with self._changed:
            self._changed.wait_for(lambda: not self._held, patience)

    def _forget(self, outcomes: list[Outcome]) -> None:
        with self._changed:
            for outcome in outcomes:
                del self._held[outcome.claim]
            self._changed.notify_all()
        self._committed(outcomes)
