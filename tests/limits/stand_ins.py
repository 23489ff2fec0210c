"""The built-in tasks with their real parameters and results, and no weights."""

from typing import ClassVar

import numpy as np

from framequeue.models import Model
from framequeue.models.generation.params import CaptionParams, ScoreParams
from framequeue.models.matching import ClassifyParams, EmbedParams, rank


class Ranker(Model):
    tasks: ClassVar = {"classify": ClassifyParams, "embed": EmbedParams}

    def run(self, batch):
        return [self.answer(request) for request in batch]

    def answer(self, request):
        if request.task == "embed":
            return {"embeddings": np.ones((len(request.inputs), 768), np.float32)}
        logits = np.linspace(-9, 1, len(request.params.prompts), dtype=np.float32)
        return {"labels": [rank(request.params.labels, x, logits, logits[np.newaxis]) for x in request.media]}


class Talker(Model):
    tasks: ClassVar = {"caption": CaptionParams, "score": ScoreParams}

    def run(self, batch):
        return [self.answer(request) for request in batch]

    def answer(self, request):
        if request.task == "caption":
            return {"text": "a", "finish_reason": "stop", "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        texts = request.params.continuations
        return {"scores": [{"continuation": x, "tokens": [x], "logprob": -1, "logprobs": [-1]} for x in texts]}
