"""Sequences that take their next step together."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from framequeue.backends.base import Step
from framequeue.models.generation.cache import Rows, tensors_of
from framequeue.models.generation.language_model import LanguageModel, Prefill


class RunningRows(Protocol):
    def add(self, read: Prefill) -> None: ...

    def remove(self, row: int) -> None:
        """Removes a row, and moves the last one into its place."""

    def step(self, tokens: list[int]) -> torch.Tensor:
        """Appends a token to each row, and gives the logits for the next."""


def swap_out(rows: list[Any], row: int) -> None:
    rows[row] = rows[-1]
    rows.pop()


class SharedCacheRows:
    def __init__(self, decoder: LanguageModel, replay: Callable[[Step], Step] | None) -> None:
        self._decoder = decoder
        self._replay = replay
        self._parts: list[Rows] = []
        self._positions: list[torch.Tensor] = []
        self._step: Step = self._forward
        self._recorded_on: list[list[torch.Tensor]] = []

    def add(self, read: Prefill) -> None:
        parts = self._decoder.parts(read.cache)
        whole = self._decoder.reads_whole_cache
        self._parts = self._parts or [Rows(fixed_shapes=bool(self._replay), whole=whole) for _ in parts]
        for rows, part in zip(self._parts, parts, strict=True):
            rows.add(tensors_of(part))
        self._positions += read.positions.unbind(-2)

    def remove(self, row: int) -> None:
        swap_out(self._positions, row)
        for rows in self._parts:
            rows.remove(row)

    def copy(self, sources: list[int], targets: list[int], count: int) -> None:
        """Between the beams of a prompt, which have taken so many steps."""
        self._parts[0].copy(sources, targets, count)

    def step(self, tokens: list[int]) -> torch.Tensor:
        self._parts[0].grow()
        masks, columns = zip(*(rows.mask() for rows in self._parts), strict=True)
        padding = len(masks[0]) - len(tokens)
        ids = torch.tensor(tokens + tokens[:1] * padding)[:, None]
        positions = torch.stack(self._positions + self._positions[:1] * padding, -2)
        self._positions = list((positions + 1).unbind(-2)[: len(tokens)])
        memory = [rows.tensors for rows in self._parts]
        if self._replay and list(map(id, memory)) != list(map(id, self._recorded_on)):
            self._step, self._recorded_on = self._replay(self._forward), memory
        inputs = (tensor.to(self._decoder.device) for tensor in (ids, positions, columns[0], *masks))
        return self._step(*inputs)[: len(tokens)]

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor, column: torch.Tensor, *masks: Any) -> torch.Tensor:
        cache = self._decoder.whole([rows.cache(len(ids), column) for rows in self._parts])
        return self._decoder.forward(ids, positions, cache, *masks)[:, 0]


class SeparateCacheRows:
    """For a model whose layers keep a state of their own kind: each row has its own cache, and its own pass."""

    def __init__(self, decoder: LanguageModel) -> None:
        self._decoder = decoder
        self._reads: list[Prefill] = []

    def add(self, read: Prefill) -> None:
        self._reads.append(read)

    def remove(self, row: int) -> None:
        swap_out(self._reads, row)

    def step(self, tokens: list[int]) -> torch.Tensor:
        device, logits = self._decoder.device, []
        for read, token in zip(self._reads, tokens, strict=True):
            ids = torch.tensor([[token]], device=device)
            logits.append(self._decoder.forward(ids, read.positions.to(device), read.cache)[0, 0])
            read.positions = read.positions + 1
        return torch.stack(logits)


def rows_for(decoder: LanguageModel, replay: Callable[[Step], Step] | None = None) -> RunningRows:
    return decoder.own_batch() or (
        SharedCacheRows(decoder, replay) if decoder.shares_steps else SeparateCacheRows(decoder)
    )
