"""Compiles a module with torch-neuronx into a graph for each batch size, beside its answers in fp32."""

import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import torch_neuronx

from framequeue.backends.artifacts import Artifact
from framequeue.backends.base import Array
from framequeue.backends.graph_digest import graph_digest

BF16, FP32 = "neuron-bf16", "neuron-fp32"
# The compiler's own default for `--auto-cast` has changed between releases.
CASTS = {BF16: ["--auto-cast", "matmult", "--auto-cast-type", "bf16"], FP32: ["--auto-cast", "none"]}
EXPECTED = "expected.npy"
PASS_BYTES = 12 * 224 * 224 * 3


def sdk_versions(*more: str) -> dict[str, str]:
    return {name: version(name) for name in ("neuronx-cc", "torch-neuronx", *more)}


def graph_file(folder: Path, size: int) -> Path:
    return folder / f"batch-{size}.pt"


class Tracing:
    def __init__(self, name: str, module: torch.nn.Module, samples: Array, batch_size: int) -> None:
        self._name, self._module, self._samples = name, module.float().eval(), samples
        # Few sizes, since each takes minutes to compile and holds its own copy of the weights on every core.
        largest = max(1, min(batch_size, PASS_BYTES // samples[0].nbytes))
        self.sizes = sorted({1, max(1, largest // 4), largest})

    def on_cpu(self, rows: Array) -> Array:
        with torch.no_grad():
            return np.asarray(self._module(torch.tensor(rows)).float())

    def ensure(self, parent: Path, engine: str, report: Callable[[str], None]) -> Path:
        """The folder of its graphs. Compiling needs no chip."""
        arguments = ["--target", "inf2", "--model-type", "transformer", *CASTS[engine]]
        recipe = {
            "graph": self._graph_digest,
            "samples": [self._samples.shape, str(self._samples.dtype)],
            "batch_sizes": self.sizes,
            "compiler_args": arguments,
            "sdk": sdk_versions(),
        }
        return Artifact(parent, self._name, recipe).ensure(partial(self._trace, arguments), report)

    @cached_property
    def _graph_digest(self) -> str:
        """Of one row and of several, which a module may treat differently."""
        return graph_digest(self._module, self._samples[:1], self._samples[[0, -1]])

    def _trace(self, arguments: list[str], folder: Path) -> None:
        np.save(folder / EXPECTED, self.on_cpu(self._samples))
        for size in self.sizes:
            example = torch.tensor(np.resize(self._samples, (size, *self._samples.shape[1:])))
            with tempfile.TemporaryDirectory() as work:
                graph = torch_neuronx.trace(
                    self._module, example, compiler_args=arguments, compiler_workdir=work, cpu_backend=True
                )
            torch.jit.save(graph, str(graph_file(folder, size)))
