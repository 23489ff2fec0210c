"""Traces a decoder's step from transformers' own modules, as a graph that only reads its cache.

The graph takes token ids, their positions, the embeddings that stand in place of some, which of the tokens need
logits, a mask for each part of the cache, and the cache's tensors. It gives those logits, and the new keys and values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from framequeue.models.generation.cache import StepLayer, tensors_of
from framequeue.models.generation.language_model import Prefill, TorchModel

HIDDEN = -1e30  # Added to a score that may not be seen.
ROWS, TOKENS, COLUMNS, USED_COLUMNS = 2, 3, 7, 5  # Of the example. A size of 1 would be taken for a constant.
UNBOUNDED = 2**31


class _TracedLayer(StepLayer):  # type: ignore[no-untyped-call]
    """Gives the joined keys with their two `blocks` attached. If only those are read, the graph has no join."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, used: int) -> None:
        self.keys, self.values, self._used = keys, values, used
        self.is_initialized = self.is_compileable = True
        self.new: list[torch.Tensor] = []

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.new, used = [key_states, value_states], torch.arange(self._used)
        earlier: list[Any] = [self.keys, self.values]
        keys, values = (torch.cat([x.index_select(2, used), y], 2) for x, y in zip(earlier, self.new, strict=True))
        keys.blocks = [earlier, self.new]  # type: ignore[attr-defined]
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._used + query_length, 0

    def get_seq_length(self) -> int:
        return self._used


class _Attention:
    """Stands in for transformers' `sdpa`. Joining the new keys to the earlier would copy the cache at each step."""

    def __init__(self) -> None:
        self._biases: dict[tuple[Any, Any], torch.Tensor] = {}  # Layers share them.

    def __call__(self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        rows, heads, tokens, width = query.shape
        blocks = getattr(key, "blocks", [(key, value)])
        lengths, key_heads = [keys.shape[2] for keys, _ in blocks], key.shape[1]
        if (given := (attention_mask, options.get("position_bias"))) not in self._biases:
            self._biases[given] = _bias(*given, lengths, heads, key_heads)
        # Heads that share keys count as further tokens of one head.
        query = query.reshape(rows, key_heads, -1, width) * (options.get("scaling") or width**-0.5)
        scores = torch.cat([query @ keys.mT for keys, _ in blocks], -1) + self._biases[given]
        weights = torch.split(scores.softmax(-1), lengths, -1)
        first, *rest = (share @ values for share, (_, values) in zip(weights, blocks, strict=True))
        return sum(rest, first).reshape(rows, heads, tokens, value.shape[-1]).transpose(1, 2), None


def _bias(mask: Any, position_bias: Any, lengths: list[int], heads: int, key_heads: int) -> torch.Tensor:
    """From transformers' columns, the used ones and then the new, to ours, which have spare ones between those."""
    bias: torch.Tensor = torch.where(mask, 0.0, HIDDEN) if mask.dtype == torch.bool else mask
    if position_bias is not None:
        bias = bias + position_bias
    if len(lengths) == 2:
        columns, tokens = torch.arange(lengths[0]), torch.arange(lengths[1])
        used = mask.shape[-1] - lengths[1]
        earlier = bias.index_select(-1, columns * (columns < used)).where(columns < used, HIDDEN)
        bias = torch.cat([earlier, bias.index_select(-1, used + tokens)], -1)
    if bias.shape[1] == 1:
        return bias.repeat(1, 1, heads // key_heads, 1)
    return bias.reshape(bias.shape[0], key_heads, -1, bias.shape[-1])


@contextmanager
def _attending_in_place() -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _Attention()
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]  # type: ignore[no-untyped-call]


class _Step(torch.nn.Module):
    def __init__(self, decoder: TorchModel) -> None:
        super().__init__()
        self.model, self._decoder = decoder.model, decoder

    def forward(self, ids: Any, positions: Any, visual: Any, shown: Any, picked: Any, masks: Any, parts: Any) -> Any:
        used = [masks[0].shape[1] - ids.shape[1], *(mask.shape[1] for mask in masks[1:])]
        layers = [
            [_TracedLayer(keys, values, length) for keys, values in zip(part[::2], part[1::2], strict=True)]
            for part, length in zip(parts, used, strict=True)
        ]
        cache = self._decoder.whole([Cache(layers=list(part)) for part in layers])
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        with (
            table.register_forward_hook(lambda _, __, embeddings: visual.where(shown[..., None], embeddings)),
            head.register_forward_pre_hook(lambda _, given: given[0].index_select(1, picked)),
            _attending_in_place(),
        ):
            logits = self._decoder.forward(ids, positions, cache, *masks)
        return logits, *(tensor for layer in layers[0] for tensor in layer.new)


def trace_step(decoder: TorchModel, read: Prefill) -> torch.export.ExportedProgram:
    """`read` is of any prompt, and gives the shapes."""
    if not decoder.shares_steps:
        raise NotImplementedError("its layers keep a state of their own kind")
    parts = [
        [torch.zeros(ROWS, tensor.shape[1], COLUMNS, tensor.shape[3]) for tensor in tensors_of(part)]
        for part in decoder.parts(read.cache)
    ]
    masks = [torch.ones(ROWS, size, dtype=torch.bool) for size in (USED_COLUMNS + TOKENS, COLUMNS)[: len(parts)]]
    ids = torch.zeros(ROWS, TOKENS, dtype=torch.long)
    positions = torch.zeros(*read.positions.shape[:-2], ROWS, TOKENS, dtype=read.positions.dtype)
    visual = torch.zeros(ROWS, TOKENS, decoder.model.get_input_embeddings().embedding_dim)
    example = (ids, positions, visual, ids > 0, torch.arange(ROWS), masks, parts)

    def free(*axes: int) -> dict[int, Any]:
        return dict.fromkeys(axes, torch.export.Dim.DYNAMIC)

    shapes = (
        *(free(0, 1), free(positions.ndim - 2, positions.ndim - 1), free(0, 1), free(0, 1), free(0)),
        [free(0, 1) for _ in masks],
        [[free(0, 2) for _ in part] for part in parts],
    )
    program = torch.export.export(_Step(decoder), example, dynamic_shapes=shapes)
    if any(size.upper < UNBOUNDED for size in program.range_constraints.values()):
        raise NotImplementedError("it treats long prompts in another way than short ones")
    return program
