"""Faster stand-ins for the linear layers of a module that must stay in torch, such as a decoder with its cache."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from framequeue.backends.cpu import machine
from framequeue.backends.cpu.rotation import SMALLEST_LAYER, TINY, hadamard, rotated_weights

ROTATION_WIDTH = 64
ZERO_LEVEL = 128


def _rotation(width: int) -> torch.Tensor:
    return hadamard(math.gcd(ROTATION_WIDTH, width))


class _Levels:
    """Tokens, rotated and scaled to fill int8. Query, key and value have one input, so the last is remembered."""

    def __init__(self) -> None:
        self._source: torch.Tensor | None = None

    def of(self, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if source is not self._source:
            rotation = _rotation(source.shape[-1])
            tokens = (source.reshape(-1, len(rotation)) @ rotation).view(source.shape)
            scale = tokens.abs().amax(-1, keepdim=True).div_(127).add_(TINY)
            self._source, self._levels = source, (tokens.div_(scale), scale)
        return self._levels


_LEVELS = _Levels()


class StandIn(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # Models look here for the number type that the layer takes.
        self.bias = layer.bias


class Int8(StandIn):
    """The scheme of `quantize_per_token`, on torch's own int8 kernels."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer)
        self._product = self.pack(*rotated_weights(layer.weight.detach(), _rotation(layer.in_features)))

    def pack(self, levels: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        raise NotImplementedError

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        tokens, scale = _LEVELS.of(source)
        product = self._product(tokens).mul_(scale)
        return product if self.bias is None else product.add_(self.bias)


class Fbgemm(Int8):
    """Quickest for the few rows of a step, but torch means to drop it."""

    def pack(self, levels: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        with warnings.catch_warnings(action="ignore"):
            zeros = torch.zeros(len(scales), dtype=torch.long)
            packed = torch.ops.quantized.linear_prepack(
                torch._make_per_channel_quantized_tensor(levels, scales.double(), zeros, 0), None
            )
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        return lambda tokens: multiply(tokens, 1.0, ZERO_LEVEL, packed)


class OneDnn(Int8):
    def pack(self, levels: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        weights = (torch.ops.onednn.qlinear_prepack(levels, None), scales, torch.zeros(len(scales), dtype=torch.long))
        output: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
        multiply = torch.ops.onednn.qlinear_pointwise.default
        return lambda tokens: multiply(tokens.add(ZERO_LEVEL + 0.5).byte(), 1.0, ZERO_LEVEL, *weights, *output)


class Bfloat16(StandIn):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer)
        self._weight = layer.weight.detach().bfloat16()

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        product = torch.nn.functional.linear(source.bfloat16(), self._weight).float()
        return product if self.bias is None else product.add_(self.bias)


STAND_INS: dict[str, type[StandIn]] = {"fbgemm-int8": Fbgemm, "onednn-int8": OneDnn, "torch-bf16": Bfloat16}


def worth_trying() -> list[str]:
    has_bfloat16 = any(flag in machine.flags() for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return [name for name, kind in STAND_INS.items() if kind is not Bfloat16 or has_bfloat16]


def _places(module: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    return [
        (parent, name)
        for parent in module.modules()
        for name, layer in parent.named_children()
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= SMALLEST_LAYER
    ]


def replace_layers(module: torch.nn.Module, stand_in: str) -> None:
    for parent, name in _places(module):
        setattr(parent, name, STAND_INS[stand_in](getattr(parent, name)))


@contextmanager
def trying(module: torch.nn.Module, stand_in: str) -> Iterator[None]:
    originals: list[tuple[Any, ...]] = [(parent, name, getattr(parent, name)) for parent, name in _places(module)]
    try:
        replace_layers(module, stand_in)
        yield
    finally:
        for original in originals:
            setattr(*original)
