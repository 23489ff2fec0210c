"""A decoder whose every step is one call of a compiled graph."""

import json
from typing import Any

import torch
from pydantic import BaseModel
from transformers import GenerationConfig
from transformers.cache_utils import DynamicCache

from framequeue.backends.base import StepGraph
from framequeue.models.generation.cache import tensors_of
from framequeue.models.generation.language_model import LanguageModel, Prefill, TorchModel
from framequeue.models.generation.prompt import Prompt

TOKENS_A_PASS = 256  # Of a prompt. The scores of attention grow with it, and each pass reads all the weights.


class GraphNotes(BaseModel):
    """All that the graph's user would otherwise have to load the weights for."""

    generation_config: str
    width: int
    cache_shapes: list[tuple[int, int]]  # The heads and the width of each tensor.

    @classmethod
    def of(cls, decoder: TorchModel, read: Prefill) -> "GraphNotes":
        return cls(
            generation_config=decoder.generation_config.to_json_string(),
            width=decoder.model.get_input_embeddings().embedding_dim,
            cache_shapes=[(x.shape[1], x.shape[3]) for x in tensors_of(decoder.parts(read.cache)[0])],
        )


class GraphModel(LanguageModel):
    """A model that encodes pictures itself, or that has an encoder, needs a `reader` for its prompts."""

    reads_whole_cache = True

    def __init__(self, graph: StepGraph, notes: GraphNotes, reader: TorchModel | None) -> None:
        super().__init__(GenerationConfig.from_dict(json.loads(notes.generation_config)), "cpu")
        self._graph, self._notes, self._reader = graph, notes, reader

    def history(self, prompt: Prompt) -> list[int]:
        return self._reader.history(prompt) if self._reader else prompt.ids

    def parts(self, cache: Any) -> list[Any]:
        return self._reader.parts(cache) if self._reader else [cache]

    def whole(self, parts: list[Any]) -> Any:
        return self._reader.whole(parts) if self._reader else parts[0]

    def read(self, prompts: list[Prompt], length: int) -> Prefill:
        if self._reader:
            read, kind = self._reader.read(prompts, length), self._graph.cache_type
            for layer in (layer for part in self.parts(read.cache) for layer in part.layers):
                layer.keys, layer.values = layer.keys.to(kind), layer.values.to(kind)
            return read
        ids = torch.tensor([prompt.ids[:length] for prompt in prompts])
        visual, shown = self._nothing_shown(ids)
        for row, prompt in enumerate(prompts):
            if prompt.visual is not None:
                visual[row, prompt.slots], shown[row, prompt.slots] = prompt.visual.float(), True
        positions, cache = torch.arange(length).expand_as(ids), DynamicCache()
        passes = -(-length // TOKENS_A_PASS)
        for piece in zip(*(x.tensor_split(passes, 1) for x in (ids, positions, visual, shown)), strict=True):
            logits = self._run([*piece, torch.tensor([piece[0].shape[1] - 1])], cache)
        return Prefill(logits[:, 0], cache, positions[:, -1:] + 1)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        return self._run([ids, positions, *self._nothing_shown(ids), torch.arange(ids.shape[1])], cache, *masks)

    def blank_cache(self, rows: int) -> list[torch.Tensor]:
        """It has one spare column, since runtimes mishandle empty tensors."""
        shapes, kind = self._notes.cache_shapes, self._graph.cache_type
        return [torch.zeros(rows, heads, 1, width, dtype=kind) for heads, width in shapes]

    def _nothing_shown(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(*ids.shape, self._notes.width), torch.zeros_like(ids, dtype=torch.bool)

    def _run(self, inputs: list[torch.Tensor], cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        """Adds the new keys and values to the cache, as transformers would."""
        (rows, tokens), (own, *fixed) = inputs[0].shape, self.parts(cache)
        lengths = [int(own.get_seq_length()) + tokens, *(part.layers[0].keys.shape[2] for part in fixed)]
        masks = masks or tuple(torch.ones(rows, length, dtype=torch.bool) for length in lengths)
        inputs += [mask[:, :length] for mask, length in zip(masks, lengths, strict=True)]
        inputs += tensors_of(own) or self.blank_cache(rows)
        inputs += [tensor for part in fixed for tensor in tensors_of(part)]
        logits, *new = self._graph.run([tensor.contiguous() for tensor in inputs])
        for layer, (keys, values) in enumerate(zip(new[::2], new[1::2], strict=True)):
            own.update(keys, values, layer)
        return logits
