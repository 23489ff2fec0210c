"""The two halves of a checkpoint as torch modules. A start from the CPU's cache never imports this."""

from pathlib import Path
from typing import Any

import torch
import transformers

from framequeue.models.loading import load_pretrained


class PictureTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = load_pretrained(transformers.SiglipVisionModel, folder)

    def forward(self, pixels: torch.Tensor) -> Any:
        # Scaled before the cast, so that a half type rounds each value once.
        scaled = pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        return self.tower(scaled.to(self.tower.dtype)).pooler_output


class TextTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = load_pretrained(transformers.SiglipTextModel, folder)

    def forward(self, ids: torch.Tensor) -> Any:
        # No attention mask: the model was trained to attend to its padding.
        return self.tower(ids).pooler_output
