"""A transformers language model, as something that reads prompts and then goes on from them."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from framequeue.models.generation.prompt import Prompt


@dataclass
class Prefill:
    """Prompts of one length that the model has read, a row for each."""

    logits: torch.Tensor  # For the first token after them.
    cache: Any
    positions: torch.Tensor  # [..., rows, 1]: of that token. Some models count in several dimensions.

    def repeat(self, counts: list[int]) -> None:
        """Lets each row stand so many times."""
        rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        self.logits, self.positions = self.logits[rows], self.positions[..., rows, :]
        self.cache.reorder_cache(rows)


class LanguageModel(ABC):
    shares_steps = True
    """Whether its cache is plain keys and values, which sequences of any lengths can share."""
    most_rows = math.inf
    reads_whole_cache = False
    """Whether a step wants its keys and values as whole tensors, not as views of the columns in use."""

    def __init__(self, generation_config: Any, device: str) -> None:
        self.generation_config = generation_config
        self.device = device

    @abstractmethod
    def history(self, prompt: Prompt) -> list[int]:
        """The tokens that come before an answer, for the rules against repetition."""

    @abstractmethod
    def read(self, prompts: list[Prompt], length: int) -> Prefill:
        """The first `length` tokens of each prompt. One that has `extras` must come alone."""

    @abstractmethod
    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        """The logits after each of `ids`. `masks` has one for each of `parts(cache)`, or none if all may be seen."""

    def parts(self, cache: Any) -> list[Any]:
        """The cache that grows with an answer, and then any that does not."""
        return [cache]

    def whole(self, parts: list[Any]) -> Any:
        return parts[0]

    def own_batch(self) -> Any:
        """An empty `RunningRows`, from a decoder whose cache lies where torch cannot reach it."""
        return None

    def go_on(self, read: Prefill, ids: torch.Tensor) -> torch.Tensor:
        """The logits after each of `ids`, whose every row goes on from the one prompt in `read`."""
        cache = copy.deepcopy(read.cache)
        if len(ids) > 1:
            cache.batch_repeat_interleave(len(ids))
        positions = read.positions + torch.arange(ids.shape[1]).expand_as(ids)
        return self.forward(ids.to(self.device), positions.to(self.device), cache)


class TorchModel(LanguageModel):
    def __init__(self, model: Any, device: str) -> None:
        super().__init__(model.generation_config, device)
        self.model = model

    def _embed(self, prompts: list[Prompt], length: int) -> torch.Tensor:
        ids = torch.tensor([prompt.ids[:length] for prompt in prompts], device=self.device)
        embeddings: torch.Tensor = self.model.get_input_embeddings()(ids)
        for row, prompt in zip(embeddings, prompts, strict=True):
            if prompt.visual is not None:
                row[prompt.slots] = prompt.visual.to(row)
        return embeddings


class Causal(TorchModel):
    def __init__(self, model: Any, device: str) -> None:
        super().__init__(model, device)
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        self.shares_steps = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._last_only = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )

    def history(self, prompt: Prompt) -> list[int]:
        return prompt.ids

    def read(self, prompts: list[Prompt], length: int) -> Prefill:
        ids = torch.tensor([prompt.ids[:length] for prompt in prompts], device=self.device)
        inputs = {"attention_mask": torch.ones_like(ids)}
        for name, value in prompts[0].extras.items():
            value = value[:, :length] if value.shape == (1, len(prompts[0].ids)) else value
            inputs[name] = value.to(self.device, self.model.dtype if value.is_floating_point() else None)
        # The hook through which `generate` lets a model count positions in its own way.
        positions = self.model._prepare_position_ids_for_generation(ids, dict(inputs))
        inputs |= {"input_ids": ids} if prompts[0].extras else {"inputs_embeds": self._embed(prompts, length)}
        # With no config, sliding layers keep every token too, and their mask does the sliding.
        cache = DynamicCache(config=None if self.shares_steps else self.model.config)
        output = self.model(**inputs, position_ids=positions, cache=cache, use_cache=True, **self._last_only)
        return Prefill(output.logits[:, -1].float(), cache, positions[..., -1:].cpu() + 1)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        mask = masks[0] if masks else None
        output = self.model(input_ids=ids, position_ids=positions, attention_mask=mask, cache=cache, use_cache=True)
        logits: torch.Tensor = output.logits.float()
        return logits


class EncoderDecoder(TorchModel):
    def history(self, prompt: Prompt) -> list[int]:
        return [self.generation_config.decoder_start_token_id]

    def read(self, prompts: list[Prompt], length: int) -> Prefill:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = torch.tensor([self.history(prompt) for prompt in prompts], device=self.device)
        embeddings = self._embed(prompts, length)
        output = self.model(inputs_embeds=embeddings, decoder_input_ids=start, cache=cache, use_cache=True)
        return Prefill(output.logits[:, -1].float(), cache, torch.ones(len(prompts), 1, dtype=torch.long))

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        own, encoded = masks or (None, None)
        # The cache has all that the decoder takes from the encoder's output, of which only the shape is read.
        keys = cache.cross_attention_cache.layers[0].keys
        output = self.model(
            encoder_outputs=(keys.new_empty(ids.shape[0], keys.shape[2], 0),),
            attention_mask=encoded,
            decoder_input_ids=ids,
            decoder_attention_mask=own,
            cache=cache,
            use_cache=True,
        )
        logits: torch.Tensor = output.logits.float()
        return logits

    def parts(self, cache: Any) -> list[Any]:
        return [cache.self_attention_cache, cache.cross_attention_cache]

    def whole(self, parts: list[Any]) -> Any:
        cache = EncoderDecoderCache(parts[0], DynamicCache())
        cache.cross_attention_cache = parts[1]  # Given at once, its length would be read back from the device.
        cache.is_updated = dict.fromkeys(range(len(parts[1])), True)
        return cache


def language_model_for(model: Any, device: str) -> TorchModel:
    return (EncoderDecoder if model.config.is_encoder_decoder else Causal)(model, device)
