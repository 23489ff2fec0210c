"""Tries each engine on a module, for its speed and its agreement with fp32."""

import logging
import time
from collections.abc import Callable

import torch

from framequeue.backends.agreement import DECODER_LIMITS, Trial, compare, timed
from framequeue.backends.base import Array, Workload
from framequeue.backends.cuda.engines import FP32, HALVES, CudaEngine
from framequeue.backends.cuda.runner import Runner

log = logging.getLogger(__name__)

WORTHWHILE = 1.05  # What an engine must gain over a more precise one.
TIMED_SECONDS = 0.2


def device_rate(runner: Runner, seconds: float = TIMED_SECONDS) -> float:
    """Rows a second in full passes, with no copies to or from the host."""
    size, rows = runner.buckets.largest, 0
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        runner.launch(size)
        runner.launch(size)
        torch.cuda.synchronize()
        rows += 2 * size
    return rows / elapsed


class Tuner:
    def __init__(self, start: Callable[[CudaEngine], Runner], samples: Array) -> None:
        self._start = start
        self._samples = samples
        reference = start(FP32)
        self._expected = reference(samples)
        self.trials = {FP32: Trial(engine=FP32.name, rows_per_second=device_rate(reference))}

    def try_engines(self, module: torch.nn.Module, fp8: bool) -> None:
        if half := next(filter(self._is_faithful, HALVES), None):
            for engine in half.refinements(module, fp8):
                if not self._is_faithful(engine):
                    break  # Each builds on the one before.

    def _is_faithful(self, engine: CudaEngine) -> bool:
        try:
            runner = self._start(engine)
            alone, results = runner(self._samples[:1]), runner(self._samples)
            self.trials[engine] = compare(engine.name, device_rate(runner), results, alone, self._expected)
        except Exception as error:
            log.warning("%s cannot run this module: %s", engine.name, error)
            return False
        return self.trials[engine].faithful()


def choose(trials: dict[CudaEngine, Trial]) -> CudaEngine:
    """`trials` run from the most precise engine to the least."""
    best = FP32
    for engine, trial in trials.items():
        if trial.faithful() and trial.rows_per_second > trials[best].rows_per_second * WORTHWHILE:
            best = engine
    return best


def halve_in_place(module: torch.nn.Module, workload: Workload) -> CudaEngine:
    """Only the parameters change type: buffers hold such things as rotary frequencies, which need all their bits."""
    expected = workload.results()
    originals = {weight: weight.data for weight in module.parameters() if weight.is_floating_point()}
    for engine in (*HALVES, FP32):
        with torch.inference_mode(False):
            for weight, original in originals.items():
                weight.data = original.to(engine.dtype)
        if engine is not FP32:
            results, rate = timed(workload.results)
            trial = compare(engine.name, rate, results, workload.first_alone(), expected)
            if trial.faithful(DECODER_LIMITS):
                return engine
    return FP32
