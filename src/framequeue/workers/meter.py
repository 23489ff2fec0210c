"""What a worker has done and how fast, for its announcements and its log."""

import logging
import time
from collections import deque
from typing import NamedTuple

import orjson

from framequeue.jobs.workers import WorkerInfo
from framequeue.logs import jobs_log
from framequeue.store.records import Outcome

LATELY_SECONDS = 10
CAPACITY_MEMORY_SECONDS = 60  # Of time with jobs in hand.
STAGES = ("fetch", "decode", "model")
FINAL = ("succeeded", "stored", "failed")


class Sample(NamedTuple):
    time: float
    jobs: int
    model_seconds: float


class Meter:
    """Keeps the figures in `info` up to date."""

    def __init__(self, info: WorkerInfo) -> None:
        self._info = info
        self.commits = 0
        self._samples = deque([Sample(time.monotonic(), 0, 0)])
        self._jobs_ended = self._seconds_with_jobs = 0.0  # Both fade.

    def count(self, outcomes: list[Outcome]) -> None:
        ended = [outcome for outcome in outcomes if outcome.ending in FINAL]
        spent = {stage: sum(x.timings.get(stage, 0) for x in ended) for stage in STAGES}
        spent["queue"] = sum(x.claim.waited for x in ended)
        self._info.stages = {stage: self._info.stages.get(stage, 0) + seconds for stage, seconds in spent.items()}
        self._info.jobs += len(ended)
        self.commits += 1
        if jobs_log.isEnabledFor(logging.INFO):
            for outcome in outcomes:
                self._log(outcome)

    def _log(self, outcome: Outcome) -> None:
        claim, ending = outcome.claim, "succeeded" if outcome.ending == "stored" else outcome.ending
        if ending == "succeeded" and claim.in_batch:
            return  # Its row says so, and there may be millions.
        fields = {"model": self._info.model, "worker": self._info.id, "ending": ending, "timings": outcome.timings}
        if claim.in_batch:
            fields["batch"] = claim.lane
        if ending in ("succeeded", "released"):
            jobs_log.info("job %s: %s", claim.id, ending, extra={"fields": fields})
        else:
            fault = orjson.loads(outcome.body)
            fields["code"] = fault["code"]
            jobs_log.warning("job %s: %s: %s", claim.id, ending, fault["message"], extra={"fields": fields})

    def sample(self, running: int, model_seconds: float) -> None:
        """At every tick. `model_seconds` includes a step that is under way."""
        info, samples, last = self._info, self._samples, self._samples[-1]
        samples.append(now := Sample(time.monotonic(), info.jobs, model_seconds))
        while now.time - samples[1].time >= LATELY_SECONDS:
            samples.popleft()
        if span := now.time - samples[0].time:
            info.rate = round((now.jobs - samples[0].jobs) / span, 3)
            info.busy = round(min(1, max(0, now.model_seconds - samples[0].model_seconds) / span), 3)
        # Only a tick that is spent wholly with jobs in hand says how fast the worker can go.
        if running and info.running:
            seconds = now.time - last.time
            fading = max(0, 1 - seconds / CAPACITY_MEMORY_SECONDS)
            self._jobs_ended = self._jobs_ended * fading + now.jobs - last.jobs
            self._seconds_with_jobs = self._seconds_with_jobs * fading + seconds
            if self._jobs_ended or self._seconds_with_jobs > CAPACITY_MEMORY_SECONDS / 2:
                info.capacity = self._jobs_ended / self._seconds_with_jobs
        info.running = running
