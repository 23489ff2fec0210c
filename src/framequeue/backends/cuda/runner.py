"""Feeds rows to a module on the GPU: as CUDA graphs, with each pass copied in while the one before it runs."""

import logging
import warnings
from collections import deque
from functools import partial
from itertools import cycle

import numpy as np
import torch

from framequeue.backends.base import Array
from framequeue.backends.cuda.graphs import capture
from framequeue.backends.fixed_sizes import BucketedForward, Buckets, Rows, pad_into

log = logging.getLogger(__name__)


class _Slot:
    """The buffers of one pass in flight."""

    def __init__(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        self.staged = torch.empty_like(inputs, device="cpu", pin_memory=True)
        self.arrived = torch.empty_like(inputs)
        self.results = torch.empty_like(outputs, device="cpu", pin_memory=True)
        # Blocking, since a spinning wait would take a core from the decoders.
        self.done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]


class Runner(BucketedForward):
    out_of_memory = torch.OutOfMemoryError

    def __init__(self, module: torch.nn.Module, sample: Array, buckets: Buckets, device: str) -> None:
        """`sample` is one row, of the shape and type of all that follow."""
        super().__init__(buckets)
        self._module = module
        self._device = torch.device(device)
        self._copying = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        first = torch.tensor(sample[np.newaxis], device=device)
        answer = self._forward(first)
        self._within_memory(lambda: self._prepare(first, answer))

    def _forward(self, rows: torch.Tensor) -> torch.Tensor:
        # As the default device, so that a constant made inside `forward` lands beside the rows.
        with torch.no_grad(), self._device:
            answers: torch.Tensor = self._module(rows)
        return answers

    def _step(self, size: int) -> None:
        self._outputs[:size] = self._forward(self._inputs[:size])

    def _prepare(self, first: torch.Tensor, answer: torch.Tensor) -> None:
        self._inputs = torch.cat([first] * self.buckets.largest)
        self._outputs = torch.cat([answer.float()] * self.buckets.largest)
        self._slots = [_Slot(self._inputs, self._outputs) for _ in range(2)]
        try:
            self._refuse_waits()
            self.graphs = self._capture()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.info("a module runs without CUDA graphs: %s", error)

    def _capture(self) -> dict[int, torch.cuda.CUDAGraph]:
        pool = torch.cuda.graph_pool_handle()
        sizes = sorted(self.buckets.sizes, reverse=True)  # The smaller ones reuse the memory of the largest.
        return {size: capture(partial(self._step, size), pool)[0] for size in sizes}

    def _refuse_waits(self) -> None:
        """Raises if the module passes values to or from the CPU. That is cleaner than a capture that fails."""
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            self._step(1)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def launch(self, size: int) -> None:
        """Starts a pass over the rows that are already on the device, and does not wait for it."""
        if self.graphs:
            self.graphs[size].replay()
        else:
            self._step(size)

    def _run(self, rows: Rows) -> Array:
        results = np.empty((len(rows), *self._outputs.shape[1:]), np.float32)
        flying: deque[tuple[_Slot, slice]] = deque()

        def land() -> None:
            slot, taken = flying.popleft()
            slot.done.synchronize()
            results[taken] = slot.results.numpy()[: taken.stop - taken.start]

        torch.cuda.synchronize()  # A call that failed may have left a pass in the buffers.
        for slot, (taken, size) in zip(cycle(self._slots), self.buckets.passes(len(rows))):
            if len(flying) == len(self._slots):
                land()
            pad_into(slot.staged.numpy()[:size], rows[taken])
            with torch.cuda.stream(self._copying):
                slot.arrived[:size].copy_(slot.staged[:size], non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._copying)
            self._inputs[:size] = slot.arrived[:size]
            self.launch(size)
            slot.results[:size].copy_(self._outputs[:size], non_blocking=True)
            slot.done.record()
            flying.append((slot, taken))
        while flying:
            land()
        return results
