"""Runs compiled graphs on the NeuronCores that this process sees. What has not been compiled is compiled first."""

import logging
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from framequeue.backends.agreement import compare
from framequeue.backends.base import Array, Backend, Build, Forward
from framequeue.backends.neuron.cores import VISIBLE_CORES, listed_cores
from framequeue.backends.neuron.graphs import Graph, Graphs
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

if TYPE_CHECKING:
    from framequeue.backends.neuron.mistral import Mistral
    from framequeue.backends.neuron.mistral_weights import Checkpoint
    from framequeue.backends.neuron.tracing import Tracing

log = logging.getLogger(__name__)

FIRST_CHIP = "0-1"


class NeuronBackend(Backend):
    busy_rows = 1  # A prompt is read by itself, so nothing is gained by letting several join at once.

    def __init__(self, entry: Entry, settings: Settings, report: Callable[[str], None]) -> None:
        super().__init__(report)
        if not find_spec("torch_neuronx"):
            raise SetupError(f"the device {entry.device!r} needs torch-neuronx; use the Neuron image (docs/neuron.md)")
        self.cores = len(listed_cores(entry.device.partition(":")[2] or os.getenv(VISIBLE_CORES) or FIRST_CHIP))
        if self.cores < 1:
            raise SetupError(f"the device {entry.device!r} names no cores; put the lower number first")
        self.cache = settings.cache
        self.compiled = settings.cache / "neuron"
        self._entry = entry
        self._loaded: list[Graphs] = []

    def _refuse_modules(self, *_: Any, **__: Any) -> NoReturn:
        """Otherwise a model that places its own torch modules would run on the CPU, and nobody would know."""
        raise SetupError(
            f"{self._entry.name} cannot run on Neuron, which takes only compiled graphs: "
            "those of SigLIP, of the Q-Former video model, and of a plug-in's `backend.compile`"
        )

    device = property(_refuse_modules)
    adapt = free_memory = _refuse_modules

    def _tracing(self, name: str, build: Build, samples: Array) -> tuple["Tracing", list[str]]:
        """Also the engines to try, the fastest first."""
        from framequeue.backends.neuron.tracing import BF16, FP32, Tracing

        self.report(f"reading the weights of the {name}")
        engines = [FP32] if self._entry.precision == "exact" else [BF16, FP32]
        return Tracing(name, build(), samples, self._entry.batch_size), engines

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Forward:
        """`key` is not used: it names files on this host, and graphs are often compiled on another."""
        from framequeue.backends.neuron.tracing import EXPECTED, graph_file

        tracing, engines = self._tracing(name, build, samples)
        for engine in engines:
            folder = tracing.ensure(self.compiled, engine, self.report)
            self._announce(name, engine)
            graphs = Graphs({x: self._load(graph_file(folder, x)) for x in tracing.sizes}, samples[0], self.cores)
            if (cosine := _unfaithful(graphs, samples, np.load(folder / EXPECTED))) is None:
                self._loaded.append(graphs)
                return graphs
            log.warning("the %s disagrees with fp32 in %s (cosine %.4f)", name, engine, cosine)
            del graphs  # The cores get their memory back.
        raise SetupError(f"the {name} gives other answers on Neuron than on the CPU, even in fp32")

    def load_traced(self, name: str, file: Path, size: int, sample: Array, call: Callable[[Any], Graph]) -> Forward:
        """A graph that the user has traced, for `size` rows like `sample`. `call` adapts its inputs and outputs."""
        self._announce(name, "neuron-traced")
        graphs = Graphs({size: call(self._load(file))}, sample, self.cores)
        try:
            graphs.try_every_core()
        except RuntimeError as error:
            raise SetupError(f"{file} does not run on a batch of shape {[size, *sample.shape]}: {error}") from error
        self._loaded.append(graphs)
        return graphs

    def _load(self, file: Path) -> Any:
        import torch_neuronx

        try:
            with torch_neuronx.neuron_cores_context(start_nc=0, nc_count=self.cores):
                return torch.jit.load(str(file))  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise SetupError(f"cannot load {file} onto the device {self._entry.device!r}: {error}") from error

    def _compiled_mistral(self, checkpoint: "Checkpoint", lengths: list[int]) -> "Mistral":
        from framequeue.backends.neuron.mistral import Mistral

        mistral = Mistral(checkpoint, self._entry.precision, self.cores, self._entry.batch_size, lengths)
        mistral.ensure(self.compiled, self.report)
        return mistral

    def mistral(self, checkpoint: "Checkpoint", lengths: list[int]) -> "Mistral":
        """A decoder that is split over the cores. Sequences are padded to `lengths`, whose last is its context."""
        mistral = self._compiled_mistral(checkpoint, lengths)
        self._announce("decoder", mistral.engine)
        mistral.load()
        return mistral

    def check_health(self) -> None:
        """Ends the process if a core fails on what it ran at the start: only a new runtime resets it."""
        try:
            for graphs in self._loaded:
                graphs.try_every_core()
        except RuntimeError as error:
            raise SystemExit(f"the device {self._entry.device} is broken: {error}") from error


def _unfaithful(graphs: Graphs, samples: Array, expected: Array) -> float | None:
    """The worst cosine with fp32 of the first graph that disagrees, if any does."""
    alone = graphs(samples[:1])
    for size in graphs.buckets.sizes:
        # In whole passes, so that this size's graph takes every row.
        rows = np.arange(-(-len(samples) // size) * size) % len(samples)
        results = np.concatenate([graphs(samples[part]) for part in rows.reshape(-1, size)])
        if not (trial := compare("", 0, results, alone, expected[rows])).faithful():
            return trial.worst_cosine
    return None
