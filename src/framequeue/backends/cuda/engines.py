"""The forms in which a module can run on a GPU."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec

import torch

FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class CudaEngine:
    name: str
    dtype: torch.dtype
    fused: bool = False
    fp8: bool = False

    def convert(self, module: torch.nn.Module, device: str) -> torch.nn.Module:
        """A copy on the device. Each weight goes straight there, so the GPU never holds it in two types."""
        placed = {}
        for tensor in (*module.parameters(), *module.buffers()):
            moved = tensor.detach().to(device).to(self.dtype if tensor.is_floating_point() else tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            placed[id(tensor)] = torch.nn.Parameter(moved, requires_grad=False) if is_parameter else moved
        converted = copy.deepcopy(module, placed)
        if self.fused:
            from framequeue.backends.cuda.fusing import fuse

            fuse(converted, self.fp8)
        return converted.eval()

    def refinements(self, module: torch.nn.Module, fp8: bool) -> list["CudaEngine"]:
        """The faster forms of this half type that are worth a try on the module, the most precise first."""
        if not find_spec("triton"):
            return []
        from framequeue.backends.cuda.fusing import fusable

        if not fusable(module):
            return []
        engines = [CudaEngine(f"{self.name}-fused", self.dtype, fused=True)]
        if fp8 and torch.cuda.get_device_capability() >= FIRST_WITH_FP8:
            engines.append(CudaEngine(f"{self.name}-fp8", self.dtype, fused=True, fp8=True))
        return engines


FP32 = CudaEngine("cuda-fp32", torch.float32)
# fp16 is the more precise, so bf16 is only for modules that overflow it.
HALVES = (CudaEngine("cuda-fp16", torch.float16), CudaEngine("cuda-bf16", torch.bfloat16))
