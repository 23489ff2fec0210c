"""Tries each engine on a module, and keeps the fastest one that agrees with fp32."""

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from framequeue.backends.base import Array, Forward
from framequeue.backends.cpu.engines import Engine

log = logging.getLogger(__name__)

EAGER = "torch-fp32"
# Stricter than the 0.998 and 0.99 that real inputs are held to, since a few samples miss the worst case.
MEAN_COSINE = 0.9988
WORST_COSINE = 0.997
SAME_IN_ANY_BATCH = 0.99995
ROWS_A_PASS = 4


class Trial(BaseModel):
    engine: str
    rows_per_second: float
    mean_cosine: float = 1
    worst_cosine: float = 1
    alone_cosine: float = 1  # Between a row's results alone and in a batch.

    @property
    def faithful(self) -> bool:
        return (
            self.mean_cosine >= MEAN_COSINE
            and self.worst_cosine >= WORST_COSINE
            and self.alone_cosine >= SAME_IN_ANY_BATCH
        )


class Tuning(BaseModel):
    trials: list[Trial]

    @property
    def winner(self) -> str:
        faithful = (trial for trial in self.trials if trial.faithful)
        return max(faithful, key=lambda trial: trial.rows_per_second).engine


def agreement(first: Array, second: Array) -> Array:
    """For each row, the cosine, less a little for any difference in length: a model's output may be one number."""
    a, b = (rows.reshape(len(rows), -1).astype(np.float64) for rows in (first, second))
    energy = np.maximum(np.square(a).sum(axis=1) + np.square(b).sum(axis=1), 1e-30)
    return np.asarray(np.nan_to_num(1 - np.square(a - b).sum(axis=1) / energy))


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
) -> Tuning:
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
        cosines = agreement(results, expected)
        trials.append(
            Trial(
                engine=engine.name,
                rows_per_second=rate,
                mean_cosine=cosines.mean(),
                worst_cosine=cosines.min(),
                alone_cosine=agreement(alone, results[:1])[0],
            )
        )
        del forward  # Or two engines' weights would be in memory at once.
    return Tuning(trials=trials)
