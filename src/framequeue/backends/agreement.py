"""When a faster number type counts as faithful to fp32, on any device."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from framequeue.backends.base import Array


class Limits(NamedTuple):
    """The least cosines."""

    mean: float
    worst: float
    alone: float  # Between a row's results alone and in a batch.


# Stricter than the 0.998 and 0.99 that real inputs are held to, since a few samples miss the worst case.
NETWORK_LIMITS = Limits(0.9988, 0.997, 0.99995)
# For the square roots of next-token probabilities, where the mean is a divergence of about 0.015 nats. A decoder's last
# bit varies with the batch and tips the rounding after it, so it may differ from itself as much as it does from fp32.
DECODER_LIMITS = Limits(0.9964, 0.991, 0.9964)


class Trial(BaseModel):
    engine: str
    rows_per_second: float
    mean_cosine: float = 1
    worst_cosine: float = 1
    alone_cosine: float | None = None  # If that was measured.

    def faithful(self, limits: Limits = NETWORK_LIMITS) -> bool:
        measured = (self.mean_cosine, self.worst_cosine, self.alone_cosine)
        return all(cosine is None or cosine >= limit for cosine, limit in zip(measured, limits, strict=True))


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


def timed(work: Callable[[], Array]) -> tuple[Array, float]:
    """Its rows, and how many it gave a second."""
    began = time.perf_counter()
    rows = work()
    return rows, len(rows) / (time.perf_counter() - began)
