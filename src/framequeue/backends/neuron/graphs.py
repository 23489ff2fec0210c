"""Traced graphs of fixed shapes, as a function of any number of rows."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from framequeue.backends.base import Array
from framequeue.backends.fixed_sizes import BucketedForward, Buckets, Rows, pad_into

Graph = Callable[[torch.Tensor], torch.Tensor]

PASSES_A_CORE = 2  # One is copied while the other runs.


class Graphs(BucketedForward):
    """Each graph lies on every core, and the runtime deals its calls out among them."""

    def __init__(self, graphs: Mapping[int, Graph], sample: Array, cores: int) -> None:
        """`graphs` are by their batch size. `sample` is one row, of the shape and type of all that follow."""
        super().__init__(Buckets(tuple(graphs)))
        self._graphs, self._sample, self._cores = graphs, sample, cores
        self._threads = ThreadPoolExecutor(PASSES_A_CORE * cores)

    def _run(self, rows: Rows) -> Array:
        passes = [self._threads.submit(self._pass, rows[taken], size) for taken, size in self.buckets.passes(len(rows))]
        return np.concatenate([one.result() for one in passes])

    def _pass(self, rows: Rows, size: int) -> Array:
        pad_into(batch := np.empty((size, *self._sample.shape), self._sample.dtype), rows)
        with torch.no_grad():
            return self._graphs[size](torch.from_numpy(batch)).float().numpy()[: len(rows)]

    def try_every_core(self) -> None:
        for _ in range(self._cores):
            self([self._sample])
