"""Pauses a batch in which nearly every input fails in the same way."""

from collections import deque

from framequeue.schema.batch import Tally
from framequeue.schema.errors import JobError
from framequeue.schema.job import Failure

RECENT = 50
NEARLY_ALL = 0.9
# These can set in at any hour. A stretch of any other code may be no more than one folder of bad files.
OUTAGE_CODES = ("input_refused", "input_unreachable", "storage_unavailable", "model_unavailable", "worker_error")


class CircuitBreaker:
    def __init__(self, resumed_from: Failure | None) -> None:
        # Whoever resumes a batch that paused for bad files has accepted them.
        self._accepted = resumed_from.code if resumed_from else None
        self._recent: deque[str | None] = deque(maxlen=RECENT)

    def note(self, error: JobError | None, tally: Tally) -> JobError | None:
        """Returns the reason to pause, if there is one."""
        if error and error.code == "input_archived":  # A bucket may have any number, and they say nothing of the rest.
            return None
        self._recent.append(error.code if error else None)
        if error is None or len(self._recent) < RECENT:
            return None
        alike = self._recent.count(error.code)
        throughout = error.code != self._accepted and tally.failures[error.code] >= NEARLY_ALL * tally.counts.total
        if alike < NEARLY_ALL * RECENT or not (error.code in OUTAGE_CODES or throughout):
            return None
        self._recent.clear()
        self._accepted = error.code  # If this run goes on, the batch has been resumed before it could stop.
        return JobError(error.code, f"{alike} of the last {RECENT} inputs failed as this one did: {error.message}")
