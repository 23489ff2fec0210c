"""The video model's ViT and Q-Former as the Neuron graphs that its users already have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framequeue.backends.base import Forward
from framequeue.backends.neuron.backend import NeuronBackend
from framequeue.backends.neuron.graphs import Graph
from framequeue.models.pixels import Normalise

VIT, VIT_BATCH = "neuron_eva_vit_batch7.pth", 7
QFORMER, QFORMER_BATCH = "neuron_bert.pth", 70
SIZE, TOKENS = 224, 257


def has_graphs(folder: Path) -> bool:
    return (folder / VIT).is_file() and (folder / QFORMER).is_file()


def traced_tower(
    backend: NeuronBackend, folder: Path, normalise: Normalise, norm: list[torch.Tensor], queries: torch.Tensor
) -> Forward:
    """`norm` is the weight and bias of the LayerNorm between the two, which neither graph holds."""
    weight, bias = norm
    width = len(weight)

    def seeing(vit: Callable[..., Any]) -> Graph:
        return lambda pixels: torch.layer_norm(vit(normalise(pixels).contiguous()).float(), [width], weight, bias)

    def asking(qformer: Callable[..., Any]) -> Graph:
        asked = queries.repeat(QFORMER_BATCH, 1, 1)
        mask = torch.ones(QFORMER_BATCH, TOKENS, dtype=torch.int64)
        return lambda features: qformer(asked, features, mask)["last_hidden_state"]

    see = backend.load_traced("ViT", folder / VIT, VIT_BATCH, np.zeros((SIZE, SIZE, 3), np.uint8), seeing)
    ask = backend.load_traced("Q-Former", folder / QFORMER, QFORMER_BATCH, np.zeros((TOKENS, width), "f4"), asking)
    return lambda pixels: ask(see(pixels))
