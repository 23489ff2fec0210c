"""From pictures to the Q-Former's answers."""

from typing import Any

import torch

from framequeue.models.pixels import Normalise


class QueryTower(torch.nn.Module):
    def __init__(self, normalise: Normalise, vision: Any, qformer: Any, queries: torch.Tensor) -> None:
        super().__init__()
        self.normalise, self.vision, self.qformer = normalise, vision, qformer
        self.queries = torch.nn.Parameter(queries.float())

    def forward(self, pixels: torch.Tensor) -> Any:
        features = self.vision(self.normalise(pixels)).last_hidden_state
        queries = self.queries.expand(pixels.shape[0], -1, -1)
        return self.qformer(query_embeds=queries, encoder_hidden_states=features).last_hidden_state
