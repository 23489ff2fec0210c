"""The first step of a tower, so that pixels reach the device as bytes."""

from collections.abc import Sequence

import torch


class Normalise(torch.nn.Module):
    """From uint8 [rows, height, width, 3] to [rows, 3, height, width] in the module's own number type."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean = torch.nn.Parameter(255 * torch.tensor(mean).view(3, 1, 1))
        self.std = torch.nn.Parameter(255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
