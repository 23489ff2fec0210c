"""When a faster number type counts as faithful to fp32, on any device."""

import time
from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from framequeue.backends.base import Array, Probe

# Stricter than the 0.998 and 0.99 that real inputs are held to, since a few samples miss the worst case.
MEAN_COSINE = 0.9988
WORST_COSINE = 0.997
SAME_IN_ANY_BATCH = 0.99995


class Trial(BaseModel):
    engine: str
    rows_per_second: float
    mean_cosine: float = 1
    worst_cosine: float = 1
    alone_cosine: float | None = None  # Between a row's results alone and in a batch, if that was measured.
    alone_limit: float = SAME_IN_ANY_BATCH

    def faithful(self, leeway: float = 1) -> bool:
        measured = (self.mean_cosine, self.worst_cosine, self.alone_cosine)
        limits = (MEAN_COSINE, WORST_COSINE, self.alone_limit)
        pairs = zip(measured, limits, strict=True)
        return all(cosine is None or 1 - cosine <= (1 - limit) * leeway for cosine, limit in pairs)


class Tuning(BaseModel):
    trials: list[Trial]
    leeway: float = 1

    @property
    def winner(self) -> str:
        faithful = (trial for trial in self.trials if trial.faithful(self.leeway))
        return max(faithful, key=lambda trial: trial.rows_per_second).engine


def agreement(first: Array, second: Array) -> Array:
    """For each row, the cosine, less a little for any difference in length: a model's output may be one number."""
    a, b = (rows.reshape(len(rows), -1).astype(np.float64) for rows in (first, second))
    energy = np.maximum(np.square(a).sum(axis=1) + np.square(b).sum(axis=1), 1e-30)
    return np.asarray(np.nan_to_num(1 - np.square(a - b).sum(axis=1) / energy))


def compare(engine: str, rate: float, results: Array, first_alone: Array | None, expected: Array) -> Trial:
    cosines = agreement(results, expected)
    return Trial(
        engine=engine,
        rows_per_second=rate,
        mean_cosine=cosines.mean(),
        worst_cosine=cosines.min(),
        alone_cosine=None if first_alone is None else agreement(first_alone, results[:1])[0],
    )


def probed(engine: str, probe: Probe, first_alone: Probe | None, expected: Array) -> Trial:
    """Of a module that is in that engine's number type just now."""
    results, rate = timed(probe)
    trial = compare(engine, rate, results, first_alone() if first_alone else None, expected)
    # The rest of the module is torch's, whose last bit varies with the batch. That tips the rounding of the layers
    # after it, so a sound number type may differ from itself by as much as it does from fp32.
    trial.alone_limit = MEAN_COSINE
    return trial


def timed(work: Callable[[], Array]) -> tuple[Array, float]:
    """Its rows, and how many it gave a second."""
    began = time.perf_counter()
    rows = work()
    return rows, len(rows) / (time.perf_counter() - began)
