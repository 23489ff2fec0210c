"""CUDA graphs, which start a thousand small kernels at the cost of one."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from framequeue.backends.base import Step

log = logging.getLogger(__name__)

T = TypeVar("T")


def capture(work: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Also gives the result of `work`, whose memory each replay fills anew."""
    work()  # Libraries choose and compile their kernels now, which they may not during a capture.
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which the inner one does not after a failure.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool):
        return graph, work()


class Replay:
    """A step with a graph for each set of shapes that it has met. Its result holds until the next call."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._pool = torch.cuda.graph_pool_handle()
        self._can_capture = True
        self.graphs: dict[tuple[torch.Size, ...], tuple[list[torch.Tensor], torch.cuda.CUDAGraph, torch.Tensor]] = {}

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        shapes = tuple(tensor.shape for tensor in tensors)
        if self._can_capture and shapes not in self.graphs:
            inputs = [tensor.clone() for tensor in tensors]
            try:
                self.graphs[shapes] = (inputs, *capture(lambda: self._step(*inputs), self._pool))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                log.warning("the decoder runs without CUDA graphs: %s", error)
                self._can_capture = False
        if shapes not in self.graphs:
            return self._step(*tensors)
        inputs, graph, result = self.graphs[shapes]
        for ours, theirs in zip(inputs, tensors, strict=True):
            ours.copy_(theirs)
        graph.replay()
        return result
