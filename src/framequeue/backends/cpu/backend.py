"""Tunes a module once on each machine, and caches the outcome."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from filelock import FileLock

from framequeue.backends.agreement import Tuning
from framequeue.backends.base import Array, Backend, Build, Forward
from framequeue.backends.cpu import machine
from framequeue.backends.cpu.engines import ENGINES, eager, export
from framequeue.backends.cpu.tuning import EAGER, tune
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.settings import Settings

log = logging.getLogger(__name__)

RECIPE = 1  # Raise it when a change to the engines makes cached graphs or choices stale.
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
        self._cache = settings.cache / "compiled"
        self._threads = settings.threads or machine.cores()

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None, leeway: float = 1) -> Forward:
        built = cache(lambda: build().float().eval())
        folder, winner = None, EAGER
        if self._entry.precision != "exact":
            folder = self._folder(name, key or _fingerprint(built, samples), samples, leeway)
            winner = self._tuned(name, built, samples, leeway, folder).winner
        self.report(f"loading the {name} ({winner})")
        self.precisions[name] = winner
        if folder is None or winner == EAGER:
            return self._in_passes(eager(built(), self._threads))
        return self._in_passes(ENGINES[winner].open(folder / winner, self._threads))

    def _folder(self, name: str, key: str, samples: Array, leeway: float) -> Path:
        runtimes = [found.version for x in ("onnxruntime", "openvino") for found in distributions(name=x)]
        host = (machine.processor(), machine.flags(), runtimes)
        identity = (RECIPE, name, key, samples.shape, samples.dtype, leeway, host)
        return self._cache / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    def _tuned(self, name: str, built: Build, samples: Array, leeway: float, folder: Path) -> Tuning:
        def report(step: str) -> None:
            self.report(f"tuning the {name} for this machine, once: {step}")

        self._cache.mkdir(parents=True, exist_ok=True)
        if not (folder / TUNING).exists():
            report("waiting for its turn")
            # One tuning at a time on a machine, or each would spoil the other's timings.
            with FileLock(self._cache / "tuning.lock"):
                if not (folder / TUNING).exists():
                    self._tune_into(folder, built, samples, leeway, report)
        return Tuning.model_validate_json((folder / TUNING).read_bytes())

    def _tune_into(
        self, folder: Path, built: Build, samples: Array, leeway: float, report: Callable[[str], None]
    ) -> None:
        scratch = self._cache / "unfinished"
        shutil.rmtree(scratch, ignore_errors=True)
        (exported := scratch / "exported").mkdir(parents=True)
        report("reading the weights")
        module = built()
        engines = [engine for engine in ENGINES.values() if engine.suits_machine()]
        report("exporting")
        try:
            export(module, samples, exported)
        except RuntimeError as error:
            log.warning("the module stays in fp32, since it cannot be exported: %s", error.__cause__ or error)
            engines = []
        trials = tune(eager(module, self._threads), engines, samples, exported, self._threads, report)
        tuning = Tuning(trials=trials, leeway=leeway)
        for loser in scratch.iterdir():
            if loser.name != tuning.winner:
                shutil.rmtree(loser)
        (scratch / TUNING).write_text(tuning.model_dump_json(indent=2))
        for file in scratch.rglob("*"):
            # After a power cut, weights that never reached the disk would read as zeros.
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)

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


def _fingerprint(built: Build, samples: Array) -> str:
    """A digest of a module's weights and of its answer to one sample, which stands for its code."""
    digest = hashlib.sha256(eager(built(), threads=1)(samples[:1]).tobytes())
    for tensor in built().state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
