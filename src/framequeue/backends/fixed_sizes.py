"""Any number of rows through a device that runs only a few fixed batch sizes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from framequeue.backends.base import Array, Forward

log = logging.getLogger(__name__)

Rows: TypeAlias = Array | Sequence[Array]
T = TypeVar("T")


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, largest: int) -> Self:
        """1, 2, 3, 4, 6, 8, 12 and so on, so that less than a third of a pass is padding."""
        steps = {factor << shift for factor in (1, 3) for shift in range(largest.bit_length())}
        return cls((*sorted(step for step in steps if step < largest), largest))

    @property
    def largest(self) -> int:
        return max(self.sizes)

    def halved(self) -> "Buckets | None":
        """The sizes up to half of the largest, if there are any."""
        sizes = tuple(size for size in self.sizes if size <= self.largest // 2)
        return Buckets(sizes) if sizes else None

    def passes(self, count: int) -> Iterator[tuple[slice, int]]:
        """Which of `count` rows each pass takes, and the size to which it is padded."""
        for start in range(0, count, self.largest):
            taken = min(self.largest, count - start)
            yield slice(start, start + taken), min(size for size in self.sizes if size >= taken)


def pad_into(batch: Array, rows: Rows) -> None:
    """Pads with the last row, since zeros may be an input that the module cannot take."""
    np.stack(list(rows), out=batch[: len(rows)])
    batch[len(rows) :] = rows[-1]


class BucketedForward(ABC):
    """A `Forward` that copies its rows into buckets, and so can take them from wherever they lie."""

    out_of_memory: ClassVar[type[Exception]] = MemoryError

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets

    def __call__(self, rows: Rows) -> Array:
        return self._within_memory(lambda: self._run(rows))

    @abstractmethod
    def _run(self, rows: Rows) -> Array:
        """Runs `self.buckets.passes`. It must be safe to repeat."""

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Halves the buckets, for good, until `work` fits."""
        while True:
            try:
                return work()
            except self.out_of_memory:
                if not (smaller := self.buckets.halved()):
                    raise
            log.warning("out of memory with passes of %d rows; going on with %d", self.buckets.largest, smaller.largest)
            self.buckets = smaller


def forward_parts(forward: Forward, parts: Sequence[Array]) -> Array:
    """`forward(np.concatenate(parts))`, without the copy where it can be spared: a GPU would sit idle during it."""
    if isinstance(forward, BucketedForward):
        return forward([row for part in parts for row in part])
    return forward(np.concatenate(parts))
