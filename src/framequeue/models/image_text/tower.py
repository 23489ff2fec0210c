"""SmolVLM's and Idefics3's way of seeing: a SigLIP encoder and a connector, on whole tiles."""

from pathlib import Path
from typing import Any

import torch
import transformers

from framequeue.models.loading import load_pretrained
from framequeue.models.pixels import Normalise


class TileTower(torch.nn.Module):
    def __init__(self, folder: Path, image_processor: Any) -> None:
        super().__init__()
        whole = load_pretrained(transformers.AutoModelForImageTextToText, folder).model
        vision = whole.vision_model
        self.normalise = Normalise(image_processor.image_mean, image_processor.image_std)
        self.patches = vision.embeddings.patch_embedding
        self.encoder, self.norm, self.connector = vision.encoder, vision.post_layernorm, whole.connector
        # The model works positions out from each tile's padding, which cannot be exported. Whole tiles have none.
        side, grid = vision.config.image_size, vision.embeddings.num_patches_per_side
        with torch.no_grad():
            blank = torch.zeros(1, 3, side, side)
            embedded = vision.embeddings(blank, torch.ones(1, grid, grid, dtype=torch.bool))
            self.positions = torch.nn.Parameter(embedded - self.patches.bias)

    def forward(self, pixels: torch.Tensor) -> Any:
        tokens = self.patches(self.normalise(pixels)).flatten(2).transpose(1, 2) + self.positions
        return self.connector(self.norm(self.encoder(inputs_embeds=tokens).last_hidden_state))
