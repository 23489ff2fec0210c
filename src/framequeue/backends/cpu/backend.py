"""Tunes a module once on each machine, and caches the outcome."""

import hashlib
import inspect
import shutil
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from framequeue.backends.agreement import Trial, Tuning
from framequeue.backends.artifacts import file_digest, publish
from framequeue.backends.base import Array, Backend, Build, Forward, Probe
from framequeue.backends.cpu import machine
from framequeue.backends.cpu.engines import ENGINES, eager
from framequeue.backends.cpu.tuning import EAGER, Report, tune_engines, tune_layers
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

if TYPE_CHECKING:
    import torch

RECIPE = 3  # Raise it when a change to the engines makes cached graphs or choices stale.
TUNING = "tuning.json"

Tune = Callable[[Path, Report], list[Trial]]


class CpuBackend(Backend):
    def __init__(self, entry: Entry, settings: Settings, report: Callable[[str], None]) -> None:
        super().__init__(report)
        free_gb = machine.free_memory() / 1e9
        if entry.memory_gb > free_gb:
            raise SetupError(
                f"{entry.name} needs {entry.memory_gb:g} GB of memory and {free_gb:.1f} GB is free; "
                "choose a smaller model or free some memory"
            )
        self._entry = entry
        self.cache = settings.cache
        self._compiled = settings.cache / "compiled"
        self.busy_rows = self._threads = settings.threads or machine.cores()

    def free_memory(self) -> int:
        return machine.free_memory()

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Forward:
        built = cache(lambda: build().float().eval())
        folder, winner = None, EAGER
        if self._entry.precision != "exact":
            identity = (key, _plugin_source(build)) if key else self._graph(built(), samples)
            folder = self._folder(name, identity, samples.shape, samples.dtype)
            winner = self._winner(name, folder, 1, partial(tune_engines, built, samples, self._threads))
        self._announce(name, winner)
        if folder is None or winner == EAGER:
            return self._in_passes(eager(built(), self._threads))
        return self._in_passes(ENGINES[winner].open(folder / winner, self._threads))

    def adapt(
        self,
        name: str,
        module: "torch.nn.Module",
        probe: Probe,
        *,
        key: str,
        leeway: float = 1,
        first_alone: Probe | None = None,
    ) -> None:
        import torch

        from framequeue.backends.cpu.layers import replace_layers

        torch.set_num_threads(self._threads)
        winner = EAGER
        if self._entry.precision != "exact":
            folder = self._folder(name, key, torch.__version__, leeway)
            winner = self._winner(
                name, folder, leeway, lambda _, report: tune_layers(module, probe, first_alone, report)
            )
        self._announce(name, winner)
        if winner != EAGER:
            replace_layers(module, winner)

    def _graph(self, module: "torch.nn.Module", samples: Array) -> str:
        import torch

        from framequeue.backends.graph_digest import graph_digest

        torch.set_num_threads(self._threads)
        return graph_digest(module, samples[[0, -1]])  # The rows that are exported.

    def _folder(self, *identity: object) -> Path:
        runtimes = [found.version for x in ("onnxruntime", "openvino") for found in distributions(name=x)]
        identity += (RECIPE, machine.processor(), machine.flags(), runtimes)
        return self._compiled / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    def _winner(self, name: str, folder: Path, leeway: float, tune: Tune) -> str:
        def report(step: str) -> None:
            self.report(f"tuning the {name} for this machine, once: {step}")

        self._compiled.mkdir(parents=True, exist_ok=True)
        if not (folder / TUNING).exists():
            report("waiting for its turn")
            # One tuning at a time on a machine, or each would spoil the other's timings.
            with FileLock(self._compiled / "tuning.lock"):
                if not (folder / TUNING).exists():
                    self._tune_into(folder, leeway, tune, report)
        return Tuning.model_validate_json((folder / TUNING).read_bytes()).winner

    def _tune_into(self, folder: Path, leeway: float, tune: Tune, report: Report) -> None:
        scratch = self._compiled / "unfinished"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        tuning = Tuning(trials=tune(scratch, report), leeway=leeway)
        for loser in scratch.iterdir():
            if loser.name != tuning.winner:
                shutil.rmtree(loser)
        (scratch / TUNING).write_text(tuning.model_dump_json(indent=2))
        publish(scratch, folder)

    def _in_passes(self, forward: Forward) -> Forward:
        """Takes any number of rows in bounded memory, and shows signs of life between passes."""
        size = self._entry.batch_size

        def run(rows: Array) -> Array:
            results = []
            for start in range(0, len(rows), size):
                if start:
                    self.report("running")
                results.append(forward(rows[start : start + size]))
            return np.concatenate(results)

        return run


def _plugin_source(build: Build) -> str | None:
    """A digest of the file that defines a plug-in's `build`, since its author may edit that and forget the key."""
    module = inspect.getmodule(build.func if isinstance(build, partial) else build)
    file = getattr(module, "__file__", None)
    if not module or not file or module.__name__.startswith("framequeue.") or not Path(file).is_file():
        return None
    return file_digest(Path(file))
