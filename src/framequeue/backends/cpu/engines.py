"""The ways to run a module on a CPU. Imports are late: a start from the cache needs only one runtime."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from framequeue.backends.base import Array, Forward, StepGraph
from framequeue.backends.cpu import machine

if TYPE_CHECKING:
    import onnx_ir
    import torch

GRAPH, EXPORTED = "model.onnx", "exported"
CACHE_AXES = 4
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


def two_rows(samples: Array) -> Array:
    """What a network is traced on. With one row, the batch size would be taken for a constant."""
    return samples[[0, -1]]


def trace_rows(module: "torch.nn.Module", samples: Array) -> "torch.export.ExportedProgram":
    import torch

    rows = torch.tensor(two_rows(samples))
    return torch.export.export(module, (rows,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def export(trace: "Callable[[], torch.export.ExportedProgram]", folder: Path) -> None:
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        program = torch.onnx.export(trace(), opset_version=23, optimize=False, verbose=False)
        assert program is not None
        weights = [*program.model.graph.initializers.values()]
        program.optimize()
        folder.mkdir(exist_ok=True)
        program.save(folder / GRAPH, external_data=True)
    # The optimiser's rules hold on to the last graph that they saw, and would keep its weights in memory for good.
    for weight in [*weights, *program.model.graph.initializers.values()]:
        weight.const_value = None


@dataclass(frozen=True)
class CpuEngine(ABC):
    """It is opened on a folder that has its files, or else the exported graph to make them from."""

    name: str
    files: str  # Engines that run the same graph share them.

    @abstractmethod
    def suits_machine(self) -> bool:
        """Whether it has a chance here, and so is worth the time to try."""

    @abstractmethod
    def rewrite(self, model: "onnx_ir.Model") -> None: ...

    @abstractmethod
    def open(self, folder: Path, threads: int) -> Forward: ...

    @abstractmethod
    def open_step(self, folder: Path, threads: int) -> StepGraph: ...

    def graph(self, folder: Path) -> Path:
        if not (graph := folder / self.files / GRAPH).exists():
            import onnx_ir

            model = onnx_ir.load(folder / EXPORTED / GRAPH)
            self.rewrite(model)
            graph.parent.mkdir(exist_ok=True)
            onnx_ir.save(model, graph, external_data="weights")
        return graph


@dataclass(frozen=True)
class OnnxRuntime(CpuEngine):
    def suits_machine(self) -> bool:
        return True

    def rewrite(self, model: "onnx_ir.Model") -> None:
        from framequeue.backends.cpu.quantize import quantize_per_token

        quantize_per_token(model)

    def open(self, folder: Path, threads: int) -> Forward:
        graph = self.graph(folder)

        def on(count: int) -> Forward:
            run = _session(graph, count)
            return lambda rows: run([rows])[0]

        if threads == 1:
            return on(1)
        with ThreadPoolExecutor(2) as pool:
            one_core, all_cores = pool.map(on, [1, threads])
        return spread(one_core, all_cores, threads)

    def open_step(self, folder: Path, threads: int) -> StepGraph:
        import torch

        run = _session(self.graph(folder), threads)
        return StepGraph(lambda inputs: list(map(torch.from_numpy, run([x.numpy() for x in inputs]))), torch.float32)


def _session(graph: Path, threads: int) -> Callable[[list[Array]], list[Array]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Spinning threads would take the cores that the decoders need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


@dataclass(frozen=True)
class OpenVino(CpuEngine):
    floats: str
    needs_one_of: tuple[str, ...]
    group: int = 0  # How many of a token's values share a scale in int8. With 0, the weights stay in `floats`.
    folds: bool = True

    def suits_machine(self) -> bool:
        return find_spec("openvino") is not None and any(flag in machine.flags() for flag in self.needs_one_of)

    def rewrite(self, model: "onnx_ir.Model") -> None:
        from framequeue.backends.cpu.quantize import quantize_in_groups

        quantize_in_groups(model, self.group, fold=self.folds)

    def _request(self, model: Any, threads: int) -> Any:
        import openvino

        options = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": self.floats,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": self.group,
            "ENABLE_CPU_PINNING": False,  # Several workers may share the machine.
        }
        return openvino.Core().compile_model(model, "CPU", options).create_infer_request()

    def open(self, folder: Path, threads: int) -> Forward:
        request = self._request(self.graph(folder), threads)
        return lambda rows: np.asarray(request.infer([rows])[0])

    def open_step(self, folder: Path, threads: int) -> StepGraph:
        """The cache is in the engine's own number type, so that a step reads it where it lies."""
        import openvino
        import torch

        floats = getattr(openvino.Type, self.floats)
        cache_type = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[self.floats]
        model = openvino.Core().read_model(self.graph(folder))
        editor = openvino.preprocess.PrePostProcessor(model)
        for ports, edit in ((model.inputs, editor.input), (model.outputs, editor.output)):
            for index, port in enumerate(ports):
                if len(port.partial_shape) == CACHE_AXES:
                    edit(index).tensor().set_element_type(floats)
        request = self._request(editor.build(), threads)

        def shared(tensor: torch.Tensor) -> Any:
            if tensor.ndim != CACHE_AXES:
                return openvino.Tensor(tensor.numpy(), shared_memory=True)
            return openvino.Tensor(tensor.view(torch.uint8).numpy(), list(tensor.shape), floats)  # NumPy has no bf16.

        def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            request.set_input_tensors(dict(enumerate(map(shared, inputs))))
            request.infer(share_outputs=True)
            outputs = (torch.from_numpy(tensor.data.copy()) for tensor in request.output_tensors)
            return [output.view(cache_type) if output.ndim == CACHE_AXES else output for output in outputs]

        return StepGraph(run, cache_type)


VNNI, BF16 = ("avx512_vnni", "avx_vnni"), ("avx512_bf16", "amx_bf16")
# The most promising first. That order decides until the machine is quiet enough to time them.
ENGINES: dict[str, CpuEngine] = {
    engine.name: engine
    for engine in (
        OpenVino("openvino-int8-bf16", "openvino-int8", "bf16", BF16, group=128),
        OpenVino("openvino-int8", "openvino-int8", "f32", VNNI, group=128),
        OnnxRuntime("onnxruntime-int8", "onnxruntime-int8"),
        OpenVino("openvino-bf16", EXPORTED, "bf16", BF16),
        OpenVino("openvino-fp16", EXPORTED, "f16", ("amx_fp16", "asimdhp")),
    )
}
# A step waits for its weights, so it gains nothing from a fixed scale, and loses nothing to finer groups.
STEP_ENGINES = {
    name: replace(engine, group=64, folds=False) if isinstance(engine, OpenVino) and engine.group else engine
    for name, engine in ENGINES.items()
}
