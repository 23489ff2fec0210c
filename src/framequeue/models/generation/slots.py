"""A compiled decoder, whose cache lies on its chip as a fixed number of slots. It is its own batch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from framequeue.models.generation.language_model import LanguageModel, Prefill
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.running import RunningRows, swap_out

if TYPE_CHECKING:
    from framequeue.backends.neuron.mistral import Mistral


@dataclass(frozen=True)
class Compiled:
    """Stands where a transformers model would."""

    graphs: "Mistral"
    generation_config: Any


class SlotModel(LanguageModel):
    """A `Prefill`'s cache is the number of a free slot, and so holds only until the next `read`, unless it is added."""

    shares_steps = False

    def __init__(self, model: Compiled) -> None:
        super().__init__(model.generation_config, "cpu")
        self._graphs = model.graphs
        self.most_rows = model.graphs.slots
        self._rows: list[int] = []
        self._lengths: dict[int, int] = {}  # Of the slots that the rows have.

    def history(self, prompt: Prompt) -> list[int]:
        return prompt.ids

    def read(self, prompts: list[Prompt], length: int) -> Prefill:
        (prompt,) = prompts
        assert prompt.visual is not None
        slot = min(set(range(self._graphs.slots)) - set(self._rows))
        logits = self._graphs.read(slot, prompt.ids[:length], prompt.visual, prompt.slots)
        return Prefill(logits[None], slot, torch.tensor([[length]]))

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any, *masks: torch.Tensor) -> torch.Tensor:
        steps = zip(ids[0].tolist(), positions[0].tolist(), strict=True)
        return torch.stack([self._step({cache: token}, {cache: at})[cache] for token, at in steps])[None]

    def _step(self, tokens: dict[int, int], lengths: dict[int, int]) -> torch.Tensor:
        """Every slot takes the step. One that has no token writes just past its end, where its next token will."""
        slots, lengths = range(self._graphs.slots), self._lengths | lengths
        return self._graphs.step([tokens.get(x, 0) for x in slots], [lengths.get(x, 1) for x in slots])

    def own_batch(self) -> RunningRows:
        self._rows, self._lengths = [], {}
        return self

    def add(self, read: Prefill) -> None:
        self._rows.append(read.cache)
        self._lengths[read.cache] = int(read.positions)

    def remove(self, row: int) -> None:
        del self._lengths[self._rows[row]]
        swap_out(self._rows, row)

    def step(self, tokens: list[int]) -> torch.Tensor:
        logits = self._step(dict(zip(self._rows, tokens, strict=True)), {})[self._rows]
        self._lengths = {slot: length + 1 for slot, length in self._lengths.items()}
        return logits
