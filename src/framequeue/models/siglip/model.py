"""Runs the pictures of a whole batch through one tower, and its texts through the other."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from framequeue.backends.base import Array, Backend, Build
from framequeue.backends.fixed_sizes import forward_parts
from framequeue.models.interface import Frames, Model, Params, Request, Result
from framequeue.models.matching import ClassifyParams, EmbedParams, pooled, rank, unit
from framequeue.models.samples import sample_pictures
from framequeue.models.weights import checkpoint_folder, checkpoint_key, read_weight
from framequeue.schema.errors import JobError, SetupError

PILLOW_BILINEAR = 2
REMEMBERED_TEXTS = 16_384
TOWERS = 2  # Raise it when their code changes, since backends keep what they have made of them.

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Prepared:
    request: Request
    texts: list[Ids]  # The text inputs of `embed`, or the prompts of `classify`.
    tokens: int  # Of those, without their padding.
    warnings: list[str]


class Siglip(Model):
    tasks: ClassVar[Mapping[str, type[Params]]] = {"embed": EmbedParams, "classify": ClassifyParams}

    def load(self, backend: Backend) -> None:
        from cachetools import LRUCache

        from framequeue.models.siglip.text import TextEncoder

        folder = checkpoint_folder(self.entry, backend.report)
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "siglip":
            raise SetupError(f"{self.entry.source} is a {config.get('model_type')!r} model, not a 'siglip' one")
        processor = json.loads((folder / "preprocessor_config.json").read_bytes())
        self.size = (processor["size"]["width"], processor["size"]["height"])
        self.resample = "bilinear" if processor.get("resample") == PILLOW_BILINEAR else "bicubic"
        self._encoder = TextEncoder(folder, config["text_config"].get("max_position_embeddings", 64))
        self._scale, self._bias = np.exp(read_weight(folder, "logit_scale")), read_weight(folder, "logit_bias")
        # A moderation service sends the same labels with every job.
        self._label_vectors: LRUCache[Ids, Array] = LRUCache(REMEMBERED_TEXTS)

        key = f"{checkpoint_key(folder, backend.cache)} {TOWERS}"
        pictures = sample_pictures(self.size)
        texts = self._encoder.samples(backend.cache, key)
        self._see = backend.compile("picture tower", _tower("PictureTower", folder), pictures, key=key)
        self._read = backend.compile("text tower", _tower("TextTower", folder), texts, key=key)
        self.facts["embedding_size"] = self._read(texts[:1]).shape[1]

    def prepare(self, request: Request) -> Prepared:
        classifying = request.task == "classify"
        texts, total, warnings = [], 0, []
        limit = self._encoder.length
        for index, text in enumerate(request.params.prompts if classifying else request.inputs):
            if not isinstance(text, str):
                continue
            ids, tokens = self._encoder.encode(text, request.params.keep_punctuation)
            texts.append(ids)
            total += min(tokens, limit)
            if tokens > limit and classifying:
                message = f"label {index} has {tokens} tokens with its template; the model reads {limit}"
                raise JobError("text_too_long", message)
            if tokens > limit:
                warnings.append(f"input {index} was cut from {tokens} tokens to the model's {limit}")
        return Prepared(request, texts, total, warnings)

    def run(self, batch: list[Prepared]) -> list[Result]:
        read = self._text_vectors(batch)
        pixels = [x.pixels for job in batch for x in job.request.media]
        vectors = unit(forward_parts(self._see, pixels)) if pixels else np.empty(0)
        seen = iter(np.split(vectors, np.cumsum([len(frames) for frames in pixels], dtype=int)))

        results: list[Result] = []
        for job in batch:
            inputs, texts = job.request.inputs, (read[ids] for ids in job.texts)
            if job.request.task == "embed":
                embeddings = [next(texts) if isinstance(x, str) else pooled(next(seen)) for x in inputs]
                notes = {"usage": job.tokens and {"prompt_tokens": job.tokens}, "warnings": job.warnings}
                results.append({"embeddings": embeddings} | {name: x for name, x in notes.items() if x})
            else:
                prompts = np.stack(list(texts))
                rankings = [self._classify(job.request.params, x, next(seen), prompts) for x in job.request.media]
                results.append({"labels": rankings})
        return results

    def _text_vectors(self, batch: list[Prepared]) -> dict[Ids, Array]:
        labels = {ids for job in batch if job.request.task == "classify" for ids in job.texts}
        vectors = {ids: self._label_vectors[ids] for ids in labels if ids in self._label_vectors}
        if new := list({ids for job in batch for ids in job.texts if ids not in vectors}):
            vectors.update(zip(new, unit(self._read(np.array(new))), strict=True))
        self._label_vectors.update((ids, vectors[ids].copy()) for ids in new if ids in labels)
        return vectors

    def _classify(self, params: ClassifyParams, shown: Frames, frames: Array, prompts: Array) -> list[Result]:
        logits = np.vstack([pooled(frames), frames]) @ prompts.T * self._scale + self._bias
        return rank(params.labels, shown, logits[0], logits[1:])


def _tower(name: str, folder: Path) -> Build:
    def build() -> Any:
        from framequeue.models.siglip import towers

        return getattr(towers, name)(folder)

    return build
