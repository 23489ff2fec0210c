"""How much more work a worker may claim."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from framequeue.state.claims import NONE_SKIPPED, Claim, Skipped
from framequeue.workers.attempt import Attempt, Conclusion
from framequeue.workers.slow_inputs import SlowInputs


class Room:
    """Counts the cost of the jobs in hand against a fixed `window`. Any thread may call it."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.free = window
        self.reopened = threading.Event()  # A claim may now take from a line that the last one skipped.
        self._bulk = 0  # The cost of the bulk jobs in hand.
        self._alone = 0  # How many of those in hand must run alone.
        self._slow = SlowInputs(window)
        self._returning_alone: list[Attempt] = []
        self._skipped = NONE_SKIPPED
        self._changed = threading.Condition()

    @property
    def spare(self) -> int:
        """What live jobs may take beyond the free room. Nothing, beside a job that must run alone."""
        with self._changed:
            overfull = max(0, self._bulk - self.window)  # With jobs that have come back from waiting for a file.
            return 0 if self._alone else min(self._bulk, self.window // 2) + overfull

    def admit(self, attempts: list[Attempt]) -> None:
        with self._changed:
            for attempt in attempts:
                self._occupy(attempt.claim, 1)

    def end(self, conclusions: Iterable[Conclusion]) -> list[Conclusion]:
        """Marks attempts as ended, and frees their room. Only an attempt's first conclusion counts, and is returned."""
        first = []
        with self._changed:
            for conclusion in conclusions:
                if not (attempt := conclusion.attempt).ended:
                    attempt.ended = True
                    if attempt not in self._slow.aside:
                        self._occupy(attempt.claim, -1)
                    first.append(conclusion)
            self._changed.notify_all()
        return first

    def reserve(self, cost: int) -> None:
        """Takes room for something other than a running job. A negative cost gives it back."""
        with self._changed:
            self.free -= cost
            self._changed.notify_all()

    def wait_for(self, needed: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.free >= needed, seconds)

    def wait_until_idle(self, seconds: float) -> bool:
        """Returns whether the work on every job in hand has ended."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.free == self.window and all(x.ended for x in self._slow.aside), seconds
            )

    @contextmanager
    def waiting(self, attempt: Attempt) -> Iterator[None]:
        """Put it around whatever may wait for one of the job's files."""
        with self._changed:
            self._slow.begin(attempt)
        try:
            yield
        finally:
            self._stop_waiting(attempt)

    def set_aside(self) -> Skipped:
        """Takes the room of the jobs that have waited too long for a file. Returns what a claim must skip."""
        with self._changed:
            for attempt in self._slow.set_aside():
                if not attempt.ended:
                    self._occupy(attempt.claim, -1)
                    self._changed.notify_all()
            self._skipped = self._slow.skipped()
            return self._skipped

    def _occupy(self, claim: Claim, times: Literal[1, -1]) -> None:
        self.free -= times * claim.cost
        self._bulk += 0 if claim.live else times * claim.cost
        self._alone += times if claim.cost == self.window else 0

    def _stop_waiting(self, attempt: Attempt) -> None:
        """A job that was set aside takes its room back at once, which stops the claims until there is room again."""
        with self._changed:
            if not self._slow.finish(attempt):
                return
            if self._skipped != NONE_SKIPPED:
                self.reopened.set()
            if attempt.ended:
                return
            self._occupy(attempt.claim, 1)
            if attempt.claim.cost == self.window:  # It must run alone: the others go first, and those like it in turn.
                self._returning_alone.append(attempt)
                self._changed.wait_for(lambda: attempt.ended or self._is_free_for(attempt))
                self._returning_alone.remove(attempt)
                self._changed.notify_all()

    def _is_free_for(self, attempt: Attempt) -> bool:
        first, *others = (x for x in self._returning_alone if not x.ended)
        return first is attempt and self.free + self.window * len(others) >= 0
