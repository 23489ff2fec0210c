"""Faster stand-ins for the linear layers of a module that must stay in torch, since it cannot be exported."""

import math
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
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
            self._source, self._levels = source, (tokens.div_(scale).add_(ZERO_LEVEL + 0.5).byte(), scale)
        return self._levels


_LEVELS = _Levels()


class StandIn(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # Models look here for the number type that the layer takes.
        self.bias = layer.bias


class Int8(StandIn):
    """The scheme of `quantize_per_token`, on the oneDNN kernel that torch has."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer)
        levels, scales = rotated_weights(layer.weight.detach(), _rotation(layer.in_features))
        zeros = torch.zeros(len(scales), dtype=torch.long)
        self._packed = (torch.ops.onednn.qlinear_prepack(levels, None), scales, zeros)

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        tokens, scale = _LEVELS.of(source)
        output: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
        product: torch.Tensor = torch.ops.onednn.qlinear_pointwise.default(
            tokens, 1.0, ZERO_LEVEL, *self._packed, *output
        ).mul_(scale)
        return product if self.bias is None else product.add_(self.bias)


class Bfloat16(StandIn):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer)
        self._weight = layer.weight.detach().bfloat16()

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        product = torch.nn.functional.linear(source.bfloat16(), self._weight).float()
        return product if self.bias is None else product.add_(self.bias)


STAND_INS: dict[str, type[StandIn]] = {"onednn-int8": Int8, "torch-bf16": Bfloat16}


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


def on_trial(module: torch.nn.Module, stand_in: str) -> ContextDecorator:
    """Decorates a function, so that the module has those stand-ins only while it runs."""
    originals = {place: getattr(*place) for place in _places(module)}
    stand_ins = {place: STAND_INS[stand_in](layer) for place, layer in originals.items()}

    def put(layers: dict[tuple[torch.nn.Module, str], Any]) -> None:
        for (parent, name), layer in layers.items():
            setattr(parent, name, layer)

    @contextmanager
    def swapped() -> Iterator[None]:
        put(stand_ins)
        try:
            yield
        finally:
            put(originals)

    return swapped()
