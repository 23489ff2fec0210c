"""Replaces SigLIP-shaped encoder layers with ones that do the same in fewer kernels, optionally with the MLP in FP8."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from framequeue.backends.cuda.kernels import FP8, Tokens, gelu_to_fp8, layer_norm

# These transformers classes have one and the same forward.
LAYERS = ("SiglipEncoderLayer", "Siglip2EncoderLayer", "SmolVLMEncoderLayer", "Idefics3EncoderLayer")
TILE = 128


class Product(nn.Module):
    """A linear layer. In FP8 it has a scale for each output channel, and its input one for each token."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, fp8: bool) -> None:
        super().__init__()
        self.fp8 = fp8
        if fp8:
            scales = weight.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
            weight, self.scales = (weight / scales).to(FP8), scales.view(1, -1)
        self.weight, self.bias = weight.T, bias

    def forward(self, tokens: Tokens) -> torch.Tensor:
        values, scales = tokens
        if scales is None:
            return torch.addmm(self.bias, values, self.weight)
        # Fast accumulation errs far less than rounding to FP8 does.
        return torch._scaled_mm(
            values, self.weight, scales, self.scales, self.bias, out_dtype=self.bias.dtype, use_fast_accum=True
        )

    def then_gelu(self, tokens: Tokens) -> Tokens:
        if self.fp8:
            return gelu_to_fp8(self(tokens))
        return torch._addmm_activation(self.bias, tokens[0], self.weight, use_gelu=True), None


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, fp8: bool) -> None:
        super().__init__()
        attention, up, down = layer.self_attn, layer.mlp.fc1, layer.mlp.fc2
        self.heads = attention.num_heads
        self.first_norm, self.second_norm, self.out = layer.layer_norm1, layer.layer_norm2, attention.out_proj
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        weight, bias = torch.cat([x.weight for x in parts]), torch.cat([x.bias for x in parts])
        self.qkv = Product(weight, bias, fp8=False)
        zeros = -up.out_features % TILE  # Whole tiles multiply faster, and GELU(0) adds nothing.
        weight, bias = functional.pad(up.weight, (0, 0, 0, zeros)), functional.pad(up.bias, (0, zeros))
        self.up = Product(weight, bias, fp8)
        self.down = Product(functional.pad(down.weight, (0, zeros)), down.bias, fp8)

    def forward(self, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None, **_: Any) -> torch.Tensor:
        rows, length, width = hidden_states.shape
        tokens = hidden_states.contiguous().view(-1, width)
        projected = self.qkv(layer_norm(tokens, self.first_norm, fp8=False))
        queries, keys, values = projected.view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, attention_mask)
        stream: torch.Tensor = self.out(attended.transpose(1, 2).reshape(-1, width))
        normalised = layer_norm(tokens, self.second_norm, self.up.fp8, add_to=stream)
        return stream.add_(self.down(self.up.then_gelu(normalised))).view(rows, length, width)


def fusable(module: nn.Module) -> list[str]:
    """The names of the layers that `fuse` replaces."""
    return [name for name, layer in module.named_modules() if _is_known(layer)]


def _is_known(layer: Any) -> bool:
    return type(layer).__name__ in LAYERS and layer.mlp.config.hidden_act == "gelu_pytorch_tanh"


def fuse(module: nn.Module, fp8: bool) -> None:
    for name in fusable(module):
        module.set_submodule(name, FusedLayer(module.get_submodule(name), fp8))
