"""Attention with one query, which both towers end in. It gives the same result with no keys or values to compute."""

from typing import Any

import torch
from torch import nn


class LoneAttention(nn.Module):
    """Projections are linear, so the keys' can be applied to the query, and the values' to their weighted sum."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, value_bias: torch.Tensor, heads: int) -> None:
        """The keys' bias adds the same to every score, which softmax ignores."""
        super().__init__()
        width = len(keys)
        self.keys = nn.Parameter(keys.detach().view(heads, -1, width) * (width // heads) ** -0.5)
        self.values = nn.Parameter(values.detach().view(heads, -1, width).mT.contiguous())
        self.value_bias = nn.Parameter(value_bias.detach().clone())

    def forward(self, query: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """[rows, 1, width] and [rows, length, width] give [rows, 1, width]."""
        by_head = query.reshape(-1, *self.keys.shape[:2]).transpose(0, 1)
        weights = ((by_head @ self.keys).transpose(0, 1) @ tokens.mT).softmax(-1)
        attended = (weights @ tokens).transpose(0, 1) @ self.values
        return torch.add(attended.transpose(0, 1).flatten(1)[:, None], self.value_bias)


class ProbeAttention(nn.Module):
    """Stands in for the `MultiheadAttention` of the picture tower's head."""

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        (queries, keys, values), biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        self.queries, self.query_bias = (nn.Parameter(x.detach().clone()) for x in (queries, biases[0]))
        self.attend, self.out = LoneAttention(keys, values, biases[2], attention.num_heads), attention.out_proj

    def forward(self, probe: torch.Tensor, tokens: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.out(self.attend(nn.functional.linear(probe, self.queries, self.query_bias), tokens)),)


class LastTokenLayer(nn.Module):
    """Stands in for the text tower's last layer, of whose output only the last token is read."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self.first_norm, self.second_norm, self.mlp = layer.layer_norm1, layer.layer_norm2, layer.mlp
        self.query, self.out, values = attention.q_proj, attention.out_proj, attention.v_proj
        self.attend = LoneAttention(attention.k_proj.weight, values.weight, values.bias, attention.num_heads)

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        tokens = self.first_norm(hidden_states)
        last = hidden_states[:, -1:] + self.out(self.attend(self.query(tokens[:, -1:]), tokens))
        return last + self.mlp(self.second_norm(last))
