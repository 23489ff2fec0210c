"""How fast a worker has been going, and how fast it can go."""

import time
from collections import deque
from typing import NamedTuple

LATELY_SECONDS = 10
CAPACITY_MEMORY_SECONDS = 60  # Of time with jobs in hand.


class Reading(NamedTuple):
    time: float
    running: int = 0
    jobs: int = 0
    model_seconds: float = 0


class RateMeter:
    """`WorkerInfo` says what `rate`, `busy` and `capacity` mean."""

    def __init__(self) -> None:
        self.rate = self.busy = 0.0
        self.capacity: float | None = None
        self._readings = deque([Reading(time.monotonic())])
        self._jobs_ended = self._seconds_with_jobs = 0.0  # Both fade.

    def sample(self, running: int, jobs: int, model_seconds: float) -> None:
        """Call it at every tick, with the jobs in hand and the totals so far."""
        readings, last = self._readings, self._readings[-1]
        readings.append(now := Reading(time.monotonic(), running, jobs, model_seconds))
        while now.time - readings[1].time >= LATELY_SECONDS:
            readings.popleft()
        if span := now.time - readings[0].time:
            self.rate = round((jobs - readings[0].jobs) / span, 3)
            self.busy = round(min(1, max(0, model_seconds - readings[0].model_seconds) / span), 3)
        # Only a tick that is spent wholly with jobs in hand says how fast the worker can go.
        if running and last.running:
            seconds = now.time - last.time
            fading = max(0, 1 - seconds / CAPACITY_MEMORY_SECONDS)
            self._jobs_ended = self._jobs_ended * fading + jobs - last.jobs
            self._seconds_with_jobs = self._seconds_with_jobs * fading + seconds
            if self._jobs_ended or self._seconds_with_jobs > CAPACITY_MEMORY_SECONDS / 2:
                self.capacity = self._jobs_ended / self._seconds_with_jobs
