"""The two halves of a checkpoint as torch modules. A start from the CPU's cache never imports this."""

from pathlib import Path
from typing import Any

import torch
import transformers

from framequeue.models.loading import load_pretrained
from framequeue.models.siglip.pooling import LastTokenLayer, ProbeAttention


def _part(tower: torch.nn.Module, name: str) -> Any:
    """transformers 4, which Neuron has, keeps it a level deeper."""
    return next(module for path, module in tower.named_modules() if path.rpartition(".")[2] == name)


class PictureTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = load_pretrained(transformers.SiglipVisionModel, folder)
        head = _part(self.tower, "head")
        head.attention = ProbeAttention(head.attention)

    def forward(self, pixels: torch.Tensor) -> Any:
        # Scaled before the cast, so that a half type rounds each value once.
        scaled = pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        return self.tower(scaled.to(self.tower.dtype)).pooler_output


class TextTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = load_pretrained(transformers.SiglipTextModel, folder)
        layers = _part(self.tower, "layers")
        layers[-1] = LastTokenLayer(layers[-1])

    def forward(self, ids: torch.Tensor) -> Any:
        # No attention mask: the model was trained to attend to its padding.
        return self.tower(ids).pooler_output
