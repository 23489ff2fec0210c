"""The ways to run a module on a CPU. Imports are late: a start from the cache needs only one runtime."""

import logging
import warnings
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from framequeue.backends.base import Array, Forward
from framequeue.backends.cpu import machine

if TYPE_CHECKING:
    import onnx_ir
    import torch

GRAPH = "model.onnx"
ACTIVATION_GROUP = 128
TURNS_A_CORE = 4


def eager(module: "torch.nn.Module", threads: int) -> Forward:
    """Plain fp32 torch: the reference that every engine is held to."""
    import torch

    torch.set_num_threads(threads)

    def forward(rows: Array) -> Array:
        with torch.inference_mode():
            result: Array = module(torch.tensor(rows)).numpy()
        return result

    return forward


def spread(one_core: Forward, all_cores: Forward, cores: int) -> Forward:
    """Gives each core rows of its own, which beats cores that meet after every operation by a tenth.

    Rows too few to go round use all the cores together, so that a lone job is quick too.
    """
    pool = ThreadPoolExecutor(cores)

    def forward(rows: Array) -> Array:
        even = len(rows) - len(rows) % cores
        # Several turns a core, so that the others make up for one that a decoder has slowed.
        turns = cores * min(TURNS_A_CORE, even // cores)
        results = list(pool.map(one_core, np.array_split(rows[:even], turns))) if even else []
        if even < len(rows):
            results.append(all_cores(rows[even:]))
        return np.concatenate(results)

    return forward


def export(module: "torch.nn.Module", samples: Array, folder: Path) -> None:
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.tensor(samples[[0, -1]]),),  # Two rows, or the batch size is taken for a constant.
            folder / GRAPH,
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=23,
            external_data=True,
            verbose=False,
        )


@dataclass(frozen=True)
class CpuEngine(ABC):
    name: str

    @abstractmethod
    def suits_machine(self) -> bool:
        """Whether it has a chance here, and so is worth the time to try."""

    @abstractmethod
    def rewrite(self, model: "onnx_ir.Model") -> None: ...

    @abstractmethod
    def open(self, folder: Path, threads: int) -> Forward: ...

    def convert(self, exported: Path, folder: Path) -> None:
        import onnx_ir

        model = onnx_ir.load(exported / GRAPH)
        self.rewrite(model)
        folder.mkdir()
        onnx_ir.save(model, folder / GRAPH, external_data="weights")


@dataclass(frozen=True)
class OnnxRuntime(CpuEngine):
    def suits_machine(self) -> bool:
        return True

    def rewrite(self, model: "onnx_ir.Model") -> None:
        from framequeue.backends.cpu.quantize import quantize_per_token

        quantize_per_token(model)

    def open(self, folder: Path, threads: int) -> Forward:
        if threads == 1:
            return self._session(folder, 1)
        with ThreadPoolExecutor(2) as pool:
            one_core, all_cores = pool.map(self._session, [folder] * 2, [1, threads])
        return spread(one_core, all_cores, threads)

    def _session(self, folder: Path, threads: int) -> Forward:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Spinning threads would take the cores that the decoders need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(folder / GRAPH, options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        return lambda rows: np.asarray(session.run(None, {name: rows})[0])


@dataclass(frozen=True)
class OpenVino(CpuEngine):
    int8: bool
    floats: str
    needs_one_of: tuple[str, ...]

    def suits_machine(self) -> bool:
        return find_spec("openvino") is not None and any(flag in machine.flags() for flag in self.needs_one_of)

    def rewrite(self, model: "onnx_ir.Model") -> None:
        from framequeue.backends.cpu.quantize import quantize_folded

        if self.int8:
            quantize_folded(model, ACTIVATION_GROUP)

    def open(self, folder: Path, threads: int) -> Forward:
        import openvino

        options = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": self.floats,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": ACTIVATION_GROUP if self.int8 else 0,
            "ENABLE_CPU_PINNING": False,  # Several workers may share the machine.
        }
        request = openvino.Core().compile_model(folder / GRAPH, "CPU", options).create_infer_request()
        return lambda rows: np.asarray(request.infer([rows])[0])


ENGINES: dict[str, CpuEngine] = {
    engine.name: engine
    for engine in (
        OnnxRuntime("onnxruntime-int8"),
        OpenVino("openvino-int8", int8=True, floats="f32", needs_one_of=("avx512_vnni", "avx_vnni")),
        OpenVino("openvino-int8-bf16", int8=True, floats="bf16", needs_one_of=("avx512_bf16", "amx_bf16")),
        OpenVino("openvino-bf16", int8=False, floats="bf16", needs_one_of=("avx512_bf16", "amx_bf16")),
        OpenVino("openvino-fp16", int8=False, floats="f16", needs_one_of=("amx_fp16", "asimdhp")),
    )
}
