"""Tries each engine on a module, for its speed and its agreement with fp32."""

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from framequeue.backends.agreement import Trial, compare
from framequeue.backends.base import Array, Forward
from framequeue.backends.cpu.engines import Engine

log = logging.getLogger(__name__)

EAGER = "torch-fp32"
ROWS_A_PASS = 4


def _measure(forward: Forward, samples: Array) -> tuple[Array, float]:
    """All results, and the rate of the best pass: the others met a cold cache or a busy machine."""
    results, rates = [], []
    for start in range(0, len(samples), ROWS_A_PASS):
        began = time.perf_counter()
        results.append(forward(samples[start : start + ROWS_A_PASS]))
        rates.append(len(results[-1]) / (time.perf_counter() - began))
    return np.concatenate(results), max(rates)


def tune(
    reference: Forward,
    engines: Iterable[Engine],
    samples: Array,
    exported: Path,
    threads: int,
    report: Callable[[str], None],
) -> list[Trial]:
    """Leaves each engine's files in a folder of its name, beside `exported`."""
    report(f"measuring {EAGER}")
    expected, rate = _measure(reference, samples)
    trials = [Trial(engine=EAGER, rows_per_second=rate)]
    for engine in engines:
        report(f"measuring {engine.name}")
        try:
            engine.convert(exported, exported.with_name(engine.name))
            forward = engine.open(exported.with_name(engine.name), threads)
            alone = forward(samples[:1])
            results, rate = _measure(forward, samples)
        except OSError:
            raise  # A full disk must not be remembered as "this engine does not work".
        except Exception as error:
            log.warning("%s cannot run this module: %s", engine.name, error)
            continue
        trials.append(compare(engine.name, rate, results, alone, expected))
        del forward  # Or two engines' weights would be in memory at once.
    return trials
