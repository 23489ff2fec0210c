"""What the model and the processor can do with no server around them. Rates are inputs a second."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

from framequeue.backends.cpu.machine import cores
from framequeue.backends.devices import open_backend
from framequeue.catalog import Entry
from framequeue.models import Frames, Request, sample_pictures
from framequeue.models.matching import EmbedParams
from framequeue.settings import Settings

BATCH = 8
BEST_ROWS = 1600  # Of a product: more would not stay in the cache.
FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def fastest(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _int8_product(rows: int, inner: int, columns: int) -> Callable[[], object]:
    left = torch.randint(0, 255, (rows, inner), dtype=torch.uint8)
    right = torch.ops.onednn.qlinear_prepack(torch.randint(-63, 64, (columns, inner), dtype=torch.int8), [rows, inner])
    scales, zeros = torch.ones(columns), torch.zeros(columns, dtype=torch.int64)
    arguments = (left, 1.0, 0, right, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
    return partial(torch.ops.onednn.qlinear_pointwise, *arguments)


def _float_product(dtype: torch.dtype, rows: int, inner: int, columns: int) -> Callable[[], object]:
    return partial(torch.nn.functional.linear, *(torch.randn(n, inner).to(dtype) for n in (rows, columns)))


def int8_products(config) -> float:
    """If an input cost only the linear layers of a SigLIP tower with this config."""
    is_text = hasattr(config, "vocab_size")
    tokens = config.max_position_embeddings if is_text else (config.image_size // config.patch_size) ** 2
    width, wide = config.hidden_size, config.intermediate_size
    shapes = [(width, 3 * width), (width, width), (width, wide), (wide, width)]
    torch.set_num_threads(cores())
    inputs = max(1, BEST_ROWS // tokens)
    seconds = sum(fastest(_int8_product(inputs * tokens, *shape), 20) for shape in shapes)
    return inputs / config.num_hidden_layers / seconds


def promising_floats() -> list[str]:
    """Fastest first, without those that a first look shows to be hopeless here."""
    looks = {name: fastest(_float_product(dtype, 256, 768, 768), 5) for name, dtype in FLOATS.items()}
    return sorted((name for name in looks if looks[name] < 2 * min(looks.values())), key=looks.get)


def plain_transformers(entry: Entry) -> dict[str, float]:
    """On ready tensors, by float type."""
    rates = {}
    for name in promising_floats():
        model = transformers.SiglipVisionModel.from_pretrained(entry.source, revision=entry.revision, dtype=name)
        pixels = torch.randn(BATCH, 3, model.config.image_size, model.config.image_size).to(model.dtype)
        with torch.inference_mode():
            rates[name] = BATCH / fastest(partial(model, pixels), 4)
    return rates


def ready_batch(entry: Entry) -> tuple[str, Callable[[], object]]:
    """The number type, and a call that runs one batch."""
    model = entry.import_class()(entry)
    model.load(backend := open_backend(entry, Settings(), lambda step: None))
    pictures = sample_pictures(model.size, BATCH)[:, np.newaxis]
    batch = [model.prepare(Request("embed", EmbedParams(), [Frames("image", x, None)])) for x in pictures]
    return backend.precisions["picture tower"], partial(model.run, batch)
