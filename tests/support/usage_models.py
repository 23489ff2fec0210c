"""Stand-ins that take the built-in tasks' own parameters."""

import time
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from framequeue.models import JobError, Model, Unfinished
from framequeue.models.generation.params import CaptionParams
from framequeue.models.matching import ClassifyParams, EmbedParams, rank, unit

NAMES = ["red", "green", "blue"]


def colour(given):
    """Of a picture; or of a text, by the colours that it names."""
    if isinstance(given, str):
        return np.array([given.count(name) for name in NAMES]) + 1e-3
    return given.pixels.mean(axis=(0, 1, 2)) + 1e-3


class Palette(Model):
    tasks: ClassVar = {"embed": EmbedParams, "classify": ClassifyParams}
    size = (8, 8)

    def run(self, batch):
        return [self.embed(x) if x.task == "embed" else self.classify(x) for x in batch]

    def embed(self, request):
        words = sum(len(given.split()) for given in request.inputs if isinstance(given, str))
        usage = {"usage": {"prompt_tokens": words}} if words else {}
        return {"embeddings": [unit(colour(given)) for given in request.inputs]} | usage

    def classify(self, request):
        labels, (shown,) = request.params.labels, request.media
        logits = 10 * unit(np.array([colour(label) for label in labels])) @ unit(colour(shown))
        return {"labels": [rank(labels, shown, logits, logits[None])]}


class Parrot(Model):
    """Repeats what it was asked a word at a step, with each input as its colour.

    It stops for good at "hold", and says nothing at all if there is a "mute".
    """

    tasks: ClassVar = {"caption": CaptionParams}
    size = (8, 8)

    def prepare(self, request):
        params, seen = request.params, [f"{x.kind}:{NAMES[colour(x).argmax()]}" for x in request.media]
        parts = [*seen, params.prompt or ""]
        if params.messages:
            parts = [seen[x] if isinstance(x, int) else x for m in params.messages for x in [m.role, *m.content]]
        return SimpleNamespace(params=params, words=" ".join(parts).split(" "), said=0)

    def run(self, batch):
        time.sleep(0.04)
        return [self.step(item) for item in batch]

    def step(self, item):
        if "mute" in item.words:
            return Unfinished()
        if item.words[item.said] == "fail":
            return JobError("model_error", "it was told to fail")
        item.said += item.words[item.said] != "hold"
        text = " ".join(item.words[: item.said]).strip()
        if item.said < min(len(item.words), item.params.max_new_tokens):
            return Unfinished(text)
        usage = {"prompt_tokens": len(item.words), "completion_tokens": item.said}
        return {"text": text, "finish_reason": "length" if item.said < len(item.words) else "stop", "usage": usage}
