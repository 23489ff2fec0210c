"""From codes to a picture, through diffusers' unCLIP pipeline."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from PIL import Image

from framequeue.models.loading import load_pretrained
from framequeue.models.seed.placement import Placement

GUIDANCE = 10
PARTS = {
    "unet": diffusers.UNet2DConditionModel,
    "vae": diffusers.AutoencoderKL,
    "image_normalizer": diffusers.StableUnCLIPImageNormalizer,
    "text_encoder": transformers.CLIPTextModel,
}
# Not the image encoder, nor the repository's other copies of the weights.
FILES = ["*.json", "tokenizer/*", *(f"{part}/*model.safetensors" for part in PARTS)]


def load_pipeline(folder: Path, dtype: torch.dtype) -> Any:
    """Its parts load one by one, since the pipeline's own loader lets weights be missing."""
    diffusers.utils.logging.disable_progress_bar()
    parts = {name: load_pretrained(kind, folder / name, dtype=dtype) for name, kind in PARTS.items()}
    # Given vectors, the pipeline asks its image encoder, which has 600 million weights, only for a number type.
    unused = transformers.CLIPVisionConfig(hidden_size=12, num_hidden_layers=0)
    parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(unused)
    unclip: Any = diffusers.StableUnCLIPImg2ImgPipeline
    pipeline = unclip.from_pretrained(folder, feature_extractor=None, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Painter:
    def __init__(
        self,
        embedder: torch.nn.Module,
        pipeline: Any,
        device: str,
        offload: bool,
        steps: int,
        alive: Callable[[], None],
    ) -> None:
        self._embedder = embedder
        self._pipeline = pipeline
        self._steps = steps
        self._alive = alive
        modules = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        self.placement = Placement([embedder, *modules], device, offload)

    def paint(self, codes: list[int], seed: int) -> Image.Image:
        """One at a time: kernels round by the size of their batch, so other pictures would change its pixels."""
        vector = self._embedder(torch.tensor([codes], device=self.placement.device))
        pixels = self._pipeline(
            image_embeds=vector.to(self._pipeline.unet.dtype),
            prompt="",
            guidance_scale=GUIDANCE,
            num_inference_steps=self._steps,
            noise_level=0,
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
            callback=lambda *_: self._alive(),
        ).images[0]
        if pixels.isnan().any():  # It would come out black.
            raise FloatingPointError('the pipeline gave NaN; try `precision = "exact"` in the catalog entry')
        return Image.fromarray(pixels.float().mul(255).round().byte().permute(1, 2, 0).cpu().numpy())
