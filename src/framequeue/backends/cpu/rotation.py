"""Int8 weights for inputs that have been rotated.

A few channels of a transformer are far larger than the rest and would take up the whole int8 range.
A Hadamard rotation spreads them over their neighbours; its inverse is folded into the weights.
"""

import math
from functools import cache

import numpy as np
import torch

SMALLEST_LAYER = 128 * 128  # Below this, quantising costs more than it saves.
TINY = 1e-20


@cache
def hadamard(width: int) -> torch.Tensor:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < width:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Mixed signs, or a shift that all channels share would land in one of them.
    signs = np.random.default_rng(0).choice([-1, 1], (width, 1))
    return torch.tensor(matrix * signs / math.sqrt(width), dtype=torch.float32)


def rotated_weights(weight: torch.Tensor, rotation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a weight of [outputs, inputs], its int8 levels and a scale for each output."""
    rotated = (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)
    # Without VNNI, x86 adds each two neighbouring products in 16 bits: their weights must fit together.
    pairs = rotated[:, :-1:2] + rotated[:, 1::2]
    scale = torch.maximum(rotated.abs().amax(1), pairs.abs_().amax(1)) / 127 + TINY
    return rotated.div_(scale[:, None]).round_().to(torch.int8), scale
