"""How fast a batch goes, where its time goes, and when it will end."""

import math
import time
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from framequeue.schema.batch import Batch, Forecast, Tally
from framequeue.schema.workers import WorkerInfo

LATELY_SECONDS = 600
LEAST_EVIDENCE_SECONDS = 3
SURE_INPUTS = 64
NO_WORKER_PATIENCE_SECONDS = 30
HISTORY_STEPS = 240
STAGES = {"fetch": "fetch", "decode": "decode", "model_share": "model"}  # By the name of a job's timing.


class PaceSample(NamedTuple):
    time: float
    ended: int
    worker_seconds: float


class Forecaster:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.effort = batch.effort.model_copy(deep=True)
        self.sampled_rate: float | None = None
        self.moving = True
        self._counted_before = self.effort.measured_until
        self._ended = 0
        self._had_worker_at = time.monotonic()
        self._samples = deque([PaceSample(time.monotonic(), 0, self.effort.worker_seconds)])

    def spent(self, stage: str, seconds: float) -> None:
        self.effort.stages[stage] = self.effort.stages.get(stage, 0) + seconds

    def note(self, finished: float, timings: dict[str, float]) -> None:
        """An item has ended, at that time on Redis's clock."""
        effort, moment = self.effort, finished - self._batch.created_at.timestamp()
        if moment <= self._counted_before:
            return
        self._ended += 1
        effort.measured_until = max(moment, effort.measured_until)
        for timing, stage in STAGES.items():
            self.spent(stage, timings.get(timing, 0))
        while moment >= HISTORY_STEPS * effort.step_seconds:
            effort.history = [sum(effort.history[at : at + 2]) for at in range(0, len(effort.history), 2)]
            effort.step_seconds *= 2
        step = int(moment / effort.step_seconds)
        effort.history += [0] * (step + 1 - len(effort.history))
        effort.history[step] += 1

    def begin_run(self) -> None:
        """A new run collects again what the last one had not written."""
        self._counted_before = self.effort.measured_until

    def forecast(self, tally: Tally, workers: list[WorkerInfo], *, moving: bool) -> Forecast:
        """Once a batch has stopped moving, only a dry run has one."""
        self.moving &= moving
        ready = sum(worker.state == "ready" for worker in workers)
        rate = self._worker_rate(ready if tally.pending else 0)
        if self._batch.dry_run:
            rate = self.sampled_rate and self.sampled_rate / max(1, ready)
        elif not self.moving:
            return Forecast(workers=ready)
        if workers or not tally.pending:
            self._had_worker_at = time.monotonic()

        now, forecast = datetime.now(UTC), Forecast(workers=ready, rate=None if rate is None else rate * ready)
        if forecast.rate:
            forecast.seconds_left = tally.pending / forecast.rate
            forecast.expected_finish = now + timedelta(seconds=min(forecast.seconds_left, 1e10))
        if self._batch.finish_by:
            allowed = (self._batch.finish_by - now).total_seconds()
            if rate and allowed > 0:
                forecast.workers_needed = max(1, math.ceil(tally.pending / rate / allowed))
            unstaffed = time.monotonic() - self._had_worker_at > NO_WORKER_PATIENCE_SECONDS
            # The first results come in a burst, and a rate from part of that would raise a false alarm.
            is_sure = self._ended >= SURE_INPUTS or time.monotonic() - self._samples[0].time > min(allowed / 20, 300)
            late = (forecast.seconds_left or 0) > allowed
            forecast.at_risk = unstaffed or (late and (is_sure or self._batch.dry_run))
        return forecast

    def _worker_rate(self, working: int) -> float | None:
        """Inputs a second for each worker, so that the forecast follows a change in their number at once."""
        now, samples = time.monotonic(), self._samples
        self.effort.worker_seconds += working * (now - samples[-1].time)
        samples.append(PaceSample(now, self._ended, self.effort.worker_seconds))
        while self._ended and len(samples) > 2 and now - samples[0].time > LATELY_SECONDS:
            # Where an input takes longer than that, the last one to end stays in view.
            if samples[1].ended == self._ended > samples[0].ended:
                break
            samples.popleft()
        if not (self._ended or working):
            self._samples = deque([samples[-1]])
        worked = samples[-1].worker_seconds - samples[0].worker_seconds
        return (self._ended - samples[0].ended) / worked if self._ended and worked >= LEAST_EVIDENCE_SECONDS else None
