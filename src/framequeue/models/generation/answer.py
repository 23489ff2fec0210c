"""One caption in the making: how its tokens are chosen, and when it ends."""

from typing import Any

import torch
import transformers

from framequeue.models.generation.params import CaptionParams
from framequeue.models.generation.wording import Wording
from framequeue.models.interface import Result, Unfinished

COLDEST = 1e-5  # Below this, logits would overflow and sampling is greedy in any case.
HALF_A_CHARACTER = "\ufffd"


def _rules(params: CaptionParams, defaults: Any, device: str) -> transformers.LogitsProcessorList:
    """In the order of transformers' `generate`. Of the checkpoint's `defaults`, those that hold in greedy decoding."""
    rules = transformers.LogitsProcessorList()
    if defaults.repetition_penalty not in (None, 1):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(defaults.repetition_penalty)))
    if size := params.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(size))
    if defaults.suppress_tokens:
        rules.append(transformers.SuppressTokensLogitsProcessor(defaults.suppress_tokens, device))
    if params.temperature >= COLDEST:
        rules.append(transformers.TemperatureLogitsWarper(float(params.temperature)))
        if params.top_k:
            rules.append(transformers.TopKLogitsWarper(params.top_k))
        if params.top_p < 1:
            rules.append(transformers.TopPLogitsWarper(params.top_p))
    return rules


class Answer:
    def __init__(
        self, params: CaptionParams, seed: int, room: int, history: list[int], wording: Wording, model: Any, device: str
    ) -> None:
        self.tokens: list[int] = []
        self._stop = params.stop
        self._room = room
        self._history = history
        self._wording = wording
        ends = model.generation_config.eos_token_id
        self._ends = set(ends if isinstance(ends, list) else [ends])
        self._rules = _rules(params, model.generation_config, device)
        # Its own generator, so that a seed gives the same text in any company.
        self._random = torch.Generator(device).manual_seed(seed) if params.temperature >= COLDEST else None

    @property
    def takes_likeliest(self) -> bool:
        return not self._rules

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        seen = torch.tensor([self._history + self.tokens], device=logits.device)
        scores: torch.Tensor = self._rules(seen, logits[None])[0]  # type: ignore[arg-type]
        if self._random is None:
            return scores.argmax()
        # The race of exponentials that `multinomial` runs, without its wait for the device.
        return (scores.softmax(-1) / torch.empty_like(scores).exponential_(generator=self._random)).argmax()

    def append(self, token: int) -> Result | Unfinished:
        self.tokens.append(token)
        ended = token in self._ends
        text = self._wording.decode(self.tokens[:-1] if ended else self.tokens).lstrip()
        if stops := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            text, ended = text[: min(stops)], True
        if ended or len(self.tokens) >= self._room:
            return {"text": text.rstrip(), "finish_reason": "stop" if ended else "length"}
        return Unfinished(self._settled(text.rstrip(HALF_A_CHARACTER)))

    def _settled(self, text: str) -> str:
        """The part that later tokens cannot take back: without what may be the start of a stop string."""
        reach = max(map(len, self._stop), default=0)
        starts = range(max(0, len(text) - reach), len(text))
        return text[: next((at for at in starts if any(x.startswith(text[at:]) for x in self._stop)), None)].rstrip()
