"""The jobs that wait for a file, and how many of them one worker puts up with."""

import resource
import time
from collections import Counter
from collections.abc import Iterable

from framequeue.state.claims import Skipped
from framequeue.workers.attempt import Attempt

PATIENCE_SECONDS = 0.25  # How long a job may keep its room while it waits for a file.
MOST_WINDOWS = 12
DESCRIPTORS_A_WAIT = 8  # It takes three, and a claim may overshoot the limits.


class SlowInputs:
    """A job that is set aside has no room in the worker. It counts against its line's limit and its key's instead.

    One that has ended counts for as long as its threads wait. The caller holds a lock.
    """

    def __init__(self, window: int) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._window = window
        self._most = min(MOST_WINDOWS * window, descriptors // DESCRIPTORS_A_WAIT)
        self._most_for_key = max(1, self._most // 3)
        self._most_for_line = min(window, self._most_for_key)
        self._files: Counter[Attempt] = Counter()
        self.aside: set[Attempt] = set()

    def begin(self, attempt: Attempt) -> None:
        self._files[attempt] += 1

    def finish(self, attempt: Attempt) -> bool:
        """Whether it was set aside, and now waits no more."""
        self._files[attempt] -= 1
        if self._files[attempt]:
            return False
        del self._files[attempt]
        was_aside = attempt in self.aside
        self.aside.discard(attempt)
        return was_aside

    def set_aside(self) -> Iterable[Attempt]:
        """Returns those that have just lost their room."""
        impatient, total = time.monotonic() - PATIENCE_SECONDS, sum(map(self._weight, self.aside))
        for attempt in self._files:
            if attempt not in self.aside and (attempt.ended or (attempt.began < impatient and total < self._most)):
                self.aside.add(attempt)
                total += self._weight(attempt)
                yield attempt

    def skipped(self) -> Skipped:
        lines: Counter[str] = Counter()
        keys: Counter[str] = Counter()
        for attempt in self.aside:
            lines[attempt.claim.line] += self._weight(attempt)
            keys[attempt.claim.key] += self._weight(attempt)
        return Skipped(
            frozenset(line for line, weight in lines.items() if weight >= self._most_for_line),
            frozenset(key for key, weight in keys.items() if weight >= self._most_for_key),
        )

    def _weight(self, attempt: Attempt) -> int:
        """Its files take threads and descriptors, and its cost says how large they may be."""
        return max(self._files[attempt], min(attempt.claim.cost, self._window // 2))
