"""Compiles what a worker would load, on a host that need have no chip."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from framequeue.backends.base import Array, Build, Forward
from framequeue.backends.neuron.backend import NeuronBackend
from framequeue.backends.neuron.graphs import Graph
from framequeue.catalog import Entry
from framequeue.settings import Settings

if TYPE_CHECKING:
    from framequeue.backends.neuron.mistral_weights import Checkpoint


class _NeedsChip(Exception):
    """The rest of the model's loading would run the decoder."""


class _Compiler(NeuronBackend):
    """A model that tries its encoders while it loads gets their answers from the CPU."""

    folders: list[Path]

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Forward:
        tracing, engines = self._tracing(name, build, samples)
        self.folders.append(tracing.ensure(self.compiled, engines[0], self.report))
        return tracing.on_cpu

    def load_traced(self, name: str, file: Path, size: int, sample: Array, call: Callable[[Any], Graph]) -> Forward:
        self.report(f"the {name} is already traced, in {file}")
        return self._refuse_modules

    def mistral(self, checkpoint: "Checkpoint", lengths: list[int]) -> NoReturn:
        self.folders.append(self._compiled_mistral(checkpoint, lengths).folder)
        raise _NeedsChip


def compile_ahead(entry: Entry, settings: Settings, report: Callable[[str], None]) -> list[Path]:
    """The folders that a worker of this entry loads."""
    # NxD Inference would ask the host what it is. Inferentia2 has the cores of trn1, the name that its kernels know.
    os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    compiler = _Compiler(entry, settings, report)
    compiler.folders = []
    with suppress(_NeedsChip):
        entry.import_class()(entry).load(compiler)
    return compiler.folders
