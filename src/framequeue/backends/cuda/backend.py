"""Runs modules on the one GPU that this process sees."""

import gc
import os
from collections.abc import Callable

import torch

from framequeue.backends.agreement import Trial
from framequeue.backends.base import Array, Backend, Build, Step, Workload
from framequeue.backends.cuda.engines import FP32, HALVES, CudaEngine
from framequeue.backends.cuda.graphs import Replay
from framequeue.backends.cuda.runner import Runner
from framequeue.backends.cuda.tuning import Tuner, choose, halve_in_place
from framequeue.backends.fixed_sizes import Buckets
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

# The GPU waits while a batch's first pass is copied, so a pass is no larger than it takes to fill the chip.
PASS_BYTES = 8 * 2**20


class CudaBackend(Backend):
    busy_rows = 128
    replays = True

    def __init__(self, entry: Entry, settings: Settings, report: Callable[[str], None]) -> None:
        super().__init__(report)
        self.device = "cuda:0"  # Pinning has hidden the others.
        self.trials: dict[str, list[Trial]] = {}
        self._entry = entry
        self.cache = settings.cache
        try:
            free_gb = self.free_memory() / 1e9
        except RuntimeError as error:
            raise SetupError(f"cannot use the device {entry.device!r}: {error}") from error
        if entry.memory_gb > free_gb:
            raise SetupError(
                f"{entry.name} needs {entry.memory_gb:g} GB of GPU memory and {entry.device} has {free_gb:.1f} GB "
                "free; choose another GPU or a smaller model"
            )
        os.environ.setdefault("TRITON_CACHE_DIR", str(settings.cache / "triton"))
        # TF32 keeps ten bits of each number, and fp32 is what everything else is held to.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Runner:
        """Tuning takes seconds here, so every start repeats it and `key` is not needed."""
        self.report(f"reading the weights of the {name}")
        module = build()
        buckets = pass_sizes(self._entry.batch_size, samples[0].nbytes)

        def start(engine: CudaEngine, buckets: Buckets) -> Runner:
            gc.collect()  # The engine before this one gives its memory back.
            torch.cuda.empty_cache()
            return Runner(engine.convert(module, self.device), samples[0], buckets, self.device)

        def start_trial(engine: CudaEngine) -> Runner:
            self.report(f"tuning the {name}: measuring {engine.name}")
            return start(engine, Buckets(tuple({1, max(1, buckets.largest // 4), buckets.largest})))

        winner = FP32
        if self._entry.precision != "exact" and any(weight.is_floating_point() for weight in module.parameters()):
            tuner = Tuner(start_trial, samples)
            # FP8 must be asked for: siglip2-base passes on the samples in FP8, and then errs on some real photos.
            tuner.try_engines(module, fp8=self._entry.options.get("fp8") is True)
            winner = choose(tuner.trials)
            self.trials[name] = list(tuner.trials.values())
        self._announce(name, winner.name)
        return start(winner, buckets)

    def adapt(self, name: str, module: torch.nn.Module, workload: Workload, *, key: str) -> None:
        """Weights that were published in a half type stay in it. Others take the first half type that agrees."""
        stored = next(module.parameters()).dtype
        winner = next((engine for engine in HALVES if engine.dtype == stored), FP32)
        if winner is FP32 and self._entry.precision != "exact":
            self.report(f"tuning the {name}")
            winner = halve_in_place(module, workload)
        self._announce(name, winner.name)

    def replay(self, step: Step) -> Step:
        return Replay(step)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def check_health(self) -> None:
        """Ends the process if CUDA is broken, since after a fault in a kernel every later call fails too."""
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            raise SystemExit(f"the CUDA context on {self._entry.device} is broken: {error}") from error


def pass_sizes(batch_size: int, row_bytes: int) -> Buckets:
    sizes = Buckets.up_to(batch_size).sizes
    return Buckets(tuple(size for size in sizes if size == 1 or size * row_bytes <= PASS_BYTES))
