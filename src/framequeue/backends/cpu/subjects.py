"""The three kinds of module that a CPU tunes: a network of rows, a decoder's step, and layers that stay in torch."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from framequeue.backends.agreement import DECODER_LIMITS, NETWORK_LIMITS
from framequeue.backends.base import Array, Build, Forward, StepGraph, TraceableStep, Workload
from framequeue.backends.cpu import machine
from framequeue.backends.cpu.engines import ENGINES, EXPORTED, STEP_ENGINES, CpuEngine, eager, export, trace_rows

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

EAGER = "torch-fp32"
ROWS_A_CORE = 2  # In a pass that is timed.
MEMORY_TO_EXPORT, DISK_TO_EXPORT = 1.25, 2  # Times the size of the weights in fp32.


class Subject(ABC):
    limits = DECODER_LIMITS
    notes = ""

    @abstractmethod
    def prepare(self, folder: Path) -> list[str]:
        """The engines that are worth trying on this machine, the most promising first."""

    @abstractmethod
    def workload(self, engine: str, folder: Path) -> Workload: ...

    def recall(self, notes: str) -> None:  # noqa: B027
        """Takes the `notes` that `prepare` made, perhaps at an earlier start."""


def _exported_for(engines: Mapping[str, CpuEngine], trace: Callable[[], Any], folder: Path) -> list[str]:
    try:
        export(trace, folder / EXPORTED)
    except OSError:
        raise
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        log.warning("the module stays in torch, since it cannot be exported: %.500s", error.__cause__ or error)
        return []
    return [name for name, engine in engines.items() if engine.suits_machine()]


class Network(Subject):
    limits = NETWORK_LIMITS

    def __init__(self, build: Build, samples: Array, threads: int) -> None:
        self._build, self._samples, self._threads = build, samples, threads

    def prepare(self, folder: Path) -> list[str]:
        return _exported_for(ENGINES, partial(trace_rows, self._build(), self._samples), folder)

    def open(self, engine: str, folder: Path) -> Forward:
        return eager(self._build(), self._threads) if engine == EAGER else ENGINES[engine].open(folder, self._threads)

    def workload(self, engine: str, folder: Path) -> Workload:
        forward, samples = self.open(engine, folder), self._samples
        full = np.resize(samples, (ROWS_A_CORE * self._threads, *samples.shape[1:]))
        alone = partial(forward, samples[:1])
        return Workload(partial(forward, samples), alone, lambda: (alone(), forward(full)))


class DecoderStep(Subject):
    def __init__(self, step: TraceableStep, threads: int) -> None:
        self._step, self._threads = step, threads

    def prepare(self, folder: Path) -> list[str]:
        if engines := _exported_for(STEP_ENGINES, partial(self._trace_if_it_fits, folder), folder):
            self.notes = self._step.notes
        return engines

    def _trace_if_it_fits(self, folder: Path) -> "torch.export.ExportedProgram":
        """A decoder that stays in torch still gets int8, with no second copy of its weights."""
        program = self._step.trace()
        size = sum(weight.nbytes for weight in program.parameters())
        if machine.free_memory() < MEMORY_TO_EXPORT * size or shutil.disk_usage(folder).free < DISK_TO_EXPORT * size:
            raise MemoryError(f"there is too little free memory or disk for a copy of its {size / 1e9:.1f} GB")
        return program

    def recall(self, notes: str) -> None:
        self._step.notes = notes

    def open(self, engine: str, folder: Path) -> StepGraph | None:
        return None if engine == EAGER else STEP_ENGINES[engine].open_step(folder, self._threads)

    def workload(self, engine: str, folder: Path) -> Workload:
        return self._step.workload(self.open(engine, folder))


class Layers(Subject):
    def __init__(self, module: "torch.nn.Module", workload: Workload) -> None:
        self._module, self._workload = module, workload

    def prepare(self, folder: Path) -> list[str]:
        from framequeue.backends.cpu.layers import worth_trying

        return worth_trying()

    def workload(self, engine: str, folder: Path) -> Workload:
        from framequeue.backends.cpu.layers import on_trial

        if engine == EAGER:
            return self._workload
        swapped, (results, first_alone, mix) = on_trial(self._module, engine), self._workload
        return Workload(swapped(results), swapped(first_alone), swapped(mix))
