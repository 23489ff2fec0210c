"""Mistral on NxD Inference 0.8: token ids, visual embeddings and their positions go in, and logits come out.

Its text models accept `inputs_embeds` and never use them. Its image-to-text application wants a vision model of its own
kind. So this is its Llama application with Pixtral's text model and the image-to-text wrapper, called directly.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed_inference.models.config import NeuronConfig
from neuronx_distributed_inference.models.image_to_text_model_wrapper import (
    IMAGE_TO_TEXT_MODEL_WRAPPER_INPUT_KEYS,
    ImageToTextModelWrapper,
)
from neuronx_distributed_inference.models.llama.modeling_llama import LlamaInferenceConfig, NeuronLlamaForCausalLM
from neuronx_distributed_inference.models.pixtral.modeling_pixtral import NeuronPixtralTextModel

from framequeue.backends.artifacts import Artifact
from framequeue.backends.neuron.mistral_weights import Checkpoint
from framequeue.backends.neuron.tracing import BF16, FP32, sdk_versions
from framequeue.schema.errors import SetupError

INT8 = "neuron-int8"
ENGINES = {"auto": BF16, "exact": FP32, "8bit": INT8}
RECIPE = 1  # Raise it when a change here makes compiled decoders stale.


class _Application(NeuronLlamaForCausalLM):  # type: ignore[misc]
    _model_cls = NeuronPixtralTextModel

    def get_model_wrapper_cls(self) -> Any:
        return ImageToTextModelWrapper


class Mistral:
    """Its keys and values stay on the chip, in `slots` lines: one for each sequence."""

    def __init__(self, checkpoint: Checkpoint, precision: str, cores: int, slots: int, lengths: list[int]) -> None:
        if precision not in ENGINES:
            raise SetupError(f"Neuron has no precision {precision!r}; use {', '.join(map(repr, ENGINES))}")
        self.engine, self.slots, self._checkpoint = ENGINES[precision], slots, checkpoint
        self._dtype = torch.float32 if self.engine == FP32 else torch.bfloat16
        self._llama = checkpoint.as_llama(lengths[-1])
        self._neuron: dict[str, Any] = {
            "tp_degree": cores,
            "batch_size": slots,
            "ctx_batch_size": 1,
            "is_continuous_batching": slots > 1,
            "seq_len": lengths[-1],
            "enable_bucketing": True,
            "context_encoding_buckets": lengths,
            "token_generation_buckets": lengths,
            "save_sharded_checkpoint": True,
        }
        if self.engine == INT8:
            self._neuron |= {"quantized": True, "quantization_dtype": "int8", "modules_to_not_convert": ["lm_head"]}
            self._neuron["quantization_type"] = "per_channel_symmetric"

    def _application(self, weights: Path) -> Any:
        neuron = NeuronConfig(torch_dtype=self._dtype, quantized_checkpoints_path=str(weights), **self._neuron)
        return _Application(str(weights), LlamaInferenceConfig(neuron, **self._llama))

    def ensure(self, parent: Path, report: Callable[[str], None]) -> None:
        report("reading the weights of the decoder")
        recipe = {"recipe": RECIPE, "engine": self.engine, "model": self._llama, "neuron": self._neuron}
        recipe |= {"weights": self._checkpoint.digest(), "sdk": sdk_versions("neuronx-distributed-inference")}
        self.folder = Artifact(parent, "decoder", recipe).ensure(self._compile, report)

    def _compile(self, folder: Path) -> None:
        # Beside the result, as a host's temporary folder may be too small for a copy of the weights.
        with tempfile.TemporaryDirectory(dir=folder) as work:
            os.environ["BASE_COMPILE_WORK_DIR"] = f"{work}/compiler/"  # By default, all compilers share one.
            self._checkpoint.write(Path(work), self._dtype, int8=self.engine == INT8)
            self._application(Path(work)).compile(str(folder))

    def load(self) -> None:
        self._loaded = self._application(self.folder)
        self._loaded.load(str(self.folder))

    def read(self, slot: int, ids: list[int], visual: torch.Tensor, positions: list[int]) -> torch.Tensor:
        """Starts a slot anew, and gives the logits after `ids`. The rows of `visual` stand in at `positions`."""
        graph, tokens = self._loaded.context_encoding_model, torch.tensor([ids])
        mask = torch.ones_like(tokens)
        # Given any other length, the wrapper replaces the visual embeddings with zeros, and raises nothing.
        padded = torch.arange(graph.get_target_bucket(tokens, mask)).clamp(max=len(positions) - 1)
        return self._call(
            graph,
            input_ids=tokens,
            attention_mask=mask,
            position_ids=torch.arange(len(ids))[None],
            seq_ids=torch.tensor([slot]),
            vision_embeddings=visual.to(self._dtype)[padded][None],
            vision_mask=torch.tensor(positions)[padded][None, :, None],
        )[0]

    def step(self, tokens: list[int], lengths: list[int]) -> torch.Tensor:
        """For every slot, writes a token after so many that it holds, and gives the logits after that."""
        positions = torch.tensor(lengths)[:, None]
        return self._call(
            self._loaded.token_generation_model,
            input_ids=torch.tensor(tokens)[:, None],
            attention_mask=(torch.arange(max(lengths)) < positions).int(),
            position_ids=positions,
            seq_ids=torch.arange(self.slots),
            vision_embeddings=torch.empty(0, dtype=self._dtype),
            vision_mask=torch.empty(0, dtype=torch.bool),
        )

    def _call(self, graph: Any, **inputs: torch.Tensor) -> torch.Tensor:
        inputs["sampling_params"] = torch.ones(len(inputs["seq_ids"]), 3)  # Unused, as nothing is sampled on the chip.
        logits: torch.Tensor = graph(*(inputs.get(x, torch.empty(0)) for x in IMAGE_TO_TEXT_MODEL_WRAPPER_INPUT_KEYS))
        return logits[:, -1, : self._llama["vocab_size"]].float()
