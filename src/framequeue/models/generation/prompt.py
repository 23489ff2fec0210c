"""What a family makes of a request, and all that a decoder needs of it."""

from dataclasses import dataclass, field

import torch

from framequeue.backends.base import Array


@dataclass(eq=False)
class Prompt:
    ids: list[int]
    text: str  # Ends as `ids` do, so that a continuation can be tokenised in its context.
    awaits_reply: bool = False  # It ends where a chat's next turn starts, rather than in the middle of a text.

    # Pictures for the family's tower, and the positions in `ids` whose embeddings its output replaces.
    pixels: Array | None = None
    slots: list[int] = field(default_factory=list)
    layout: list[int] | None = None  # The picture for each run of slots, if not each once in order.
    visual: torch.Tensor | None = None  # [slots, width], once the pictures are encoded.

    # For a model that encodes pictures itself: the rest of its processor's output.
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
