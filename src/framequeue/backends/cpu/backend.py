"""Tunes a module once on each machine, and caches the outcome."""

import hashlib
import inspect
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from framequeue.backends.artifacts import file_digest, publish
from framequeue.backends.base import Array, Backend, Build, Forward, StepGraph, TraceableStep, Workload
from framequeue.backends.cpu import machine
from framequeue.backends.cpu.engines import ENGINES, STEP_ENGINES, eager, two_rows
from framequeue.backends.cpu.subjects import EAGER, DecoderStep, Layers, Network, Subject
from framequeue.backends.cpu.tuning import Tuning, qualify, settle
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

if TYPE_CHECKING:
    import torch

RECIPE = 4  # Raise it when a change to the engines makes cached graphs or choices stale.
TUNING = "tuning.json"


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
        self._expected_steps: dict[str, Future[StepGraph]] = {}

    def free_memory(self) -> int:
        return machine.free_memory()

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Forward:
        built = cache(lambda: build().float().eval())
        if self._entry.precision == "exact":
            self._announce(name, EAGER)
            return self._in_passes(eager(built(), self._threads))
        identity = (key, _plugin_source(build)) if key else self._graph(built(), samples)
        folder = self._folder(name, identity, samples.shape, samples.dtype)
        network = Network(built, samples, self._threads)
        with self._tuned(name, network, folder) as tuning:
            return self._in_passes(network.open(tuning.winner, folder))

    def expect_step(self, key: str) -> None:
        folder = self._folder("step", key)
        if self._entry.precision != "exact" and (folder / TUNING).exists():
            tuning = _read(folder)
            if not tuning.is_open and tuning.winner != EAGER:
                open_step = STEP_ENGINES[tuning.winner].open_step
                self._expected_steps[key] = ThreadPoolExecutor(1).submit(open_step, folder, self._threads)

    def compile_step(self, name: str, step: TraceableStep, *, key: str) -> StepGraph | None:
        import torch

        torch.set_num_threads(self._threads)
        if self._entry.precision == "exact":
            return None
        subject, folder = DecoderStep(step, self._threads), self._folder("step", key)
        with self._tuned(name, subject, folder) as tuning:
            expected = self._expected_steps.pop(key, None)
            return expected.result() if expected else subject.open(tuning.winner, folder)

    def adapt(self, name: str, module: "torch.nn.Module", workload: Workload, *, key: str) -> None:
        import torch

        from framequeue.backends.cpu.layers import replace_layers

        torch.set_num_threads(self._threads)
        if self._entry.precision == "exact":
            self._announce(name, EAGER)
            return
        folder = self._folder(name, key, torch.__version__)
        with self._tuned(name, Layers(module, workload), folder) as tuning:
            if tuning.winner != EAGER:
                replace_layers(module, tuning.winner)

    def _graph(self, module: "torch.nn.Module", samples: Array) -> str:
        import torch

        from framequeue.backends.graph_digest import graph_digest

        torch.set_num_threads(self._threads)
        return graph_digest(module, two_rows(samples))

    def _folder(self, *identity: object) -> Path:
        runtimes = [found.version for x in ("onnxruntime", "openvino") for found in distributions(name=x)]
        identity += (RECIPE, machine.processor(), machine.flags(), runtimes)
        return self._compiled / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    @contextmanager
    def _tuned(self, name: str, subject: Subject, folder: Path) -> Iterator[Tuning]:
        """Within it, the winner's files are sure to stay."""

        def report(step: str) -> None:
            self.report(f"tuning the {name} for this machine, once: {step}")

        self._compiled.mkdir(parents=True, exist_ok=True)
        if is_new := not (folder / TUNING).exists():
            report("waiting for its turn")
            # One tuning at a time on a machine, or each would spoil the other's timings.
            with FileLock(self._compiled / "tuning.lock"):
                if not (folder / TUNING).exists():
                    scratch = self._compiled / "unfinished"
                    shutil.rmtree(scratch, ignore_errors=True)
                    scratch.mkdir()
                    tuning = qualify(subject, scratch, self._threads, report)
                    _keep(settle(tuning, subject, scratch, self._threads, report), scratch)
                    publish(scratch, folder)
        with FileLock(folder / "lock") if _read(folder).is_open else nullcontext():
            tuning = _read(folder)
            subject.recall(tuning.notes)
            if tuning.is_open and not is_new:
                _keep(tuning := settle(tuning, subject, folder, self._threads, report), folder)
            self._announce(name, tuning.winner)
            yield tuning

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


def _read(folder: Path) -> Tuning:
    return Tuning.model_validate_json((folder / TUNING).read_bytes())


def _keep(tuning: Tuning, folder: Path) -> None:
    """Saves it, and removes the files of the engines that can no longer win."""
    with (draft := folder / "tuning.unfinished").open("w") as file:
        file.write(tuning.model_dump_json(indent=2))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / TUNING)
    contenders = tuning.contenders if tuning.is_open else [tuning.winner]
    wanted = {ENGINES[name].files for name in contenders if name in ENGINES}
    for files in folder.iterdir():
        if files.is_dir() and files.name not in wanted:
            shutil.rmtree(files)


def _plugin_source(build: Build) -> str | None:
    """A digest of the file that defines a plug-in's `build`, since its author may edit that and forget the key."""
    module = inspect.getmodule(build.func if isinstance(build, partial) else build)
    file = getattr(module, "__file__", None)
    if not module or not file or module.__name__.startswith("framequeue.") or not Path(file).is_file():
        return None
    return file_digest(Path(file))
