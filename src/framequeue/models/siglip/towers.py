"""The two halves of a checkpoint as torch modules. A start from the CPU's cache never imports this."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from framequeue.jobs.errors import SetupError


def _load(kind: Any, folder: Path) -> Any:
    transformers.logging.set_verbosity(logging.ERROR)  # Each tower would list the other's weights as unused.
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tower, loading = kind.from_pretrained(folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):
        raise SetupError(f"the checkpoint in {folder} lacks {len(missing)} weights, such as {missing[0]}")
    return tower


class PictureTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = _load(transformers.SiglipVisionModel, folder)

    def forward(self, pixels: torch.Tensor) -> Any:
        # Scaled before the cast, so that a half type rounds each value once.
        scaled = pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        return self.tower(scaled.to(self.tower.dtype)).pooler_output


class TextTower(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tower = _load(transformers.SiglipTextModel, folder)

    def forward(self, ids: torch.Tensor) -> Any:
        # No attention mask: the model was trained to attend to its padding.
        return self.tower(ids).pooler_output
