"""From a picture to its codes, and from codes to the vector that unCLIP draws, on transformers' BLIP-2 modules."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.blip_2.modeling_blip_2 import Blip2EncoderLayer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from framequeue.models.pixels import Normalise
from framequeue.models.seed.options import Sizes
from framequeue.models.seed.params import CODES_A_PICTURE
from framequeue.schema.errors import SetupError

Weights = dict[str, torch.Tensor]

VIT = "visual_encoder."
# From the checkpoint's names to those of the modules here, applied in order.
RENAMES = {
    r"^visual_encoder\.cls_token": "vision.embeddings.class_embedding",
    r"^visual_encoder\.pos_embed": "vision.embeddings.position_embedding",
    r"^visual_encoder\.patch_embed\.proj": "vision.embeddings.patch_embedding",
    r"^visual_encoder\.blocks": "vision.encoder.layers",
    r"^ln_vision": "vision.post_layernorm",
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.attn\.proj\.": ".attn.projection.",
    r"\.attn\.": ".self_attn.",
    r"^Qformer\.bert\.embeddings\.LayerNorm": "qformer.layernorm",
    r"^Qformer\.bert": "qformer",
    r"attention\.self\.": "attention.attention.",
    r"^quantize\.embedding\.weight": "codebook",
}


def _blocks(width: int, heads: int, mlp_width: int, **more: Any) -> Any:
    sizes: dict[str, Any] = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": mlp_width}
    more["attn_implementation"] = "sdpa"
    return transformers.Blip2VisionConfig(**sizes, **more)


def _task_layer(narrow: int, wide: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(narrow, narrow), nn.Tanh(), nn.Linear(narrow, wide))


class Encoder(nn.Module):
    """From normalised pixels to [pictures, 32] codes."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        shape = {
            "num_hidden_layers": sizes.vision_layers,
            "image_size": sizes.image_size,
            "patch_size": sizes.patch_size,
        }
        vision = _blocks(sizes.vision_width, sizes.vision_heads, sizes.vision_mlp_width, **shape)
        self.vision = transformers.Blip2VisionModel(vision)
        self.vision.post_layernorm.eps = 1e-5  # The blocks' is 1e-6.
        qformer = transformers.Blip2QFormerConfig(
            hidden_size=sizes.qformer_width,
            num_hidden_layers=sizes.qformer_layers,
            num_attention_heads=sizes.qformer_heads,
            intermediate_size=sizes.qformer_mlp_width,
            encoder_hidden_size=sizes.vision_width,
        )
        self.qformer = transformers.Blip2QFormerModel(qformer)
        self.query_tokens = nn.Parameter(torch.empty(1, CODES_A_PICTURE, sizes.qformer_width))
        self.encode_task_layer = _task_layer(sizes.qformer_width, sizes.code_width)
        self.codebook = nn.Parameter(torch.empty(sizes.codebook_size, sizes.code_width))

    def causal_mask(self) -> torch.Tensor:
        """Additive and 4-D: transformers misreads a bool one under eager attention, and raises nothing."""
        return self.query_tokens.new_full((CODES_A_PICTURE,) * 2, -torch.inf).triu(1)[None, None]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        answers = self.qformer(
            query_embeds=self.query_tokens.expand(len(pixels), -1, -1),
            attention_mask=self.causal_mask().expand(len(pixels), -1, -1, -1),
            encoder_hidden_states=self.vision(pixels).last_hidden_state,
        ).last_hidden_state
        points = self.encode_task_layer(answers)
        return torch.cdist(points, self.codebook, compute_mode="donot_use_mm_for_euclid_dist").argmin(-1)


class Embedder(nn.Module):
    """From [pictures, 32] codes to unCLIP's `image_embeds`."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, (first, second, last) = sizes.decoder_width, sizes.image_down_widths
        self.codebook = nn.Parameter(torch.empty(sizes.codebook_size, sizes.code_width))
        self.decode_task_layer = _task_layer(sizes.code_width, width)
        self.pos_embed_image = nn.Parameter(torch.empty(1, CODES_A_PICTURE, width))
        block = _blocks(width, sizes.decoder_heads, sizes.decoder_mlp_width)
        self.blocks_image = nn.Sequential(*(Blip2EncoderLayer(block) for _ in range(sizes.decoder_layers)))
        self.image_down = nn.Sequential(
            nn.Linear(width, first, bias=False),
            nn.ReLU(),
            nn.Linear(first, second, bias=False),
            nn.ReLU(),
            nn.Linear(second, last, bias=False),
        )
        self.distill_image_proj = nn.Linear(CODES_A_PICTURE * last, sizes.image_embed_width)

    def forward(self, codes: torch.Tensor) -> Any:
        tokens = self.blocks_image(self.decode_task_layer(self.codebook[codes]) + self.pos_embed_image)
        return self.distill_image_proj(self.image_down(tokens).flatten(1))


def read_weights(file: Path, vit_file: Path) -> Weights:
    """Under the checkpoint's own names. `vit_file` is read only if `file` has no ViT."""
    if not file.is_file():
        raise SetupError(f"there is no {file}")
    weights: Weights = torch.load(file, map_location="cpu", weights_only=True)
    if any(name.startswith(VIT) for name in weights):
        return weights
    if not vit_file.is_file():
        raise SetupError(f"{file} has no ViT, and there is no {vit_file}; name that file as `options.vit`")
    vit = torch.load(vit_file, map_location="cpu", weights_only=True)
    return weights | {VIT + name: weight for name, weight in vit.items()}


def _renamed(weights: Weights) -> Weights:
    renamed = {}
    for name, weight in weights.items():
        # The ViT's keys have no bias, and transformers wants one for query, key and value together.
        if name.endswith(".q_bias") and (value := weights.get(name.replace(".q_bias", ".v_bias"))) is not None:
            name, weight = name.replace(".q_bias", ".qkv.bias"), torch.cat([weight, torch.zeros_like(weight), value])
        for pattern, ours in RENAMES.items():
            name = re.sub(pattern, ours, name)
        renamed[name] = weight
    return renamed


def _filled(kind: type[nn.Module], sizes: Sizes, weights: Weights) -> nn.Module:
    with torch.device("meta"):
        module = kind(sizes)
    places = module.state_dict()
    if missing := [name for name in places if name not in weights]:
        raise SetupError(f"the picture tokenizer's checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    for name, place in places.items():
        if (shape := weights[name].shape) != place.shape:
            raise SetupError(
                f"the picture tokenizer's {name} is {list(shape)}; `options.sizes` has {list(place.shape)}"
            )
    module.load_state_dict({name: weights[name].float() for name in places}, assign=True)
    return module.eval().requires_grad_(False)


def load_quantizer(weights: Weights, sizes: Sizes) -> tuple[nn.Sequential, nn.Module]:
    """The way from uint8 pixels to codes, and the `Embedder`. Both stay fp32: a rounding error can change a code."""
    weights = _renamed(weights)
    encoder = nn.Sequential(Normalise(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD), _filled(Encoder, sizes, weights))
    return encoder, _filled(Embedder, sizes, weights)
