"""A Mistral checkpoint in the form in which NxD Inference takes it: as a Llama, which has the same layers."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from framequeue.backends.artifacts import file_digest
from framequeue.schema.errors import SetupError

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
LARGEST_INT8 = 127


class Checkpoint:
    def __init__(self, folder: Path, embeddings: torch.Tensor) -> None:
        """`embeddings` replace the checkpoint's own."""
        self.config = transformers.AutoConfig.from_pretrained(folder)
        if self.config.model_type != "mistral":
            raise SetupError(f"{folder} holds a {self.config.model_type!r} model, and Neuron runs only a 'mistral' one")
        self._folder, self._embeddings = folder, embeddings
        self._files = sorted(folder.glob("*.safetensors"))
        with torch.device("meta"):
            model = transformers.MistralForCausalLM(self.config)
        self._shapes = {name: list(weight.shape) for name, weight in model.state_dict().items()}
        self._check_weights()

    def _check_weights(self) -> None:
        """NxD Inference passes over a weight that is missing."""
        found: dict[str, list[int]] = {}
        for file in self._files:
            with safe_open(file, "pt") as tensors:
                found |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        found[EMBEDDINGS] = list(self._embeddings.shape)
        for name, shape in self._shapes.items():
            if name not in found:
                raise SetupError(f"the checkpoint in {self._folder} lacks the weight {name} in its .safetensors files")
            if found[name] != shape:
                raise SetupError(f"{name} has the shape {found[name]}, and {self._folder}/config.json asks for {shape}")

    def as_llama(self, context: int) -> dict[str, Any]:
        config = self.config
        # transformers 5 saves the base under `rope_parameters`; 4.57 then gives 10,000 as `rope_theta`, and no error.
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise SetupError(f"{self._folder}/config.json asks for {kind!r} rotary scaling, which Neuron is not given")
        if (window := config.sliding_window or context) < context:
            raise SetupError(f"on Neuron, set options.context to at most the model's sliding window, {window}")
        return {name: getattr(config, name) for name in (*SIZES, "vocab_size", "rms_norm_eps", "hidden_act")} | {
            "head_dim": config.head_dim or config.hidden_size // config.num_attention_heads,
            "rope_theta": rope.get("rope_theta") or config.rope_theta,
            "max_position_embeddings": max(context, config.max_position_embeddings),
            "pad_token_id": 0,
        }

    def digest(self) -> str:
        digest = hashlib.sha256(self._embeddings.contiguous().numpy().data)
        for file in self._files:
            digest.update(file_digest(file).encode())
        return digest.hexdigest()

    def write(self, folder: Path, dtype: torch.dtype, int8: bool) -> None:
        """Rounded a weight at a time: the SDK's own quantiser holds the whole model in fp32, which is 29 GB."""
        weights = {EMBEDDINGS: self._embeddings.to(dtype)}
        for file in self._files:
            with safe_open(file, "pt") as tensors:
                for name in (self._shapes.keys() - {EMBEDDINGS}) & set(tensors.keys()):
                    weight = tensors.get_tensor(name)
                    if int8 and weight.ndim == 2 and name != HEAD:
                        scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / LARGEST_INT8
                        weights[name] = (weight / scale).round().to(torch.int8)
                        weights[name.removesuffix("weight") + "scale"] = scale
                    else:
                        weights[name] = weight.to(dtype)
        save_file(weights, folder / "model.safetensors")
