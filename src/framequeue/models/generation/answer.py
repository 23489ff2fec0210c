"""An answer that is being written: how its tokens are chosen, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from framequeue.models.generation.params import SamplingParams
from framequeue.models.generation.tokenizer import PromptTokenizer
from framequeue.models.interface import Result, Unfinished

COLDEST = 1e-5  # Below this, logits would overflow and sampling is greedy in any case.
HALF_A_CHARACTER = "\ufffd"

Grammar = Callable[[list[int]], tuple[torch.Tensor, bool]]
"""From an answer so far to a mask of the tokens that cannot come next, and whether that next one is free text."""


@dataclass(eq=False)
class Strand:
    """The tokens that one row of the batch has written."""

    tokens: list[int] = field(default_factory=list)
    score: float = 0  # Only beams keep one.


def _text_rules(params: SamplingParams, defaults: Any, device: str) -> list[Any]:
    """In the order of transformers' `generate`. Of the checkpoint's `defaults`, those that hold in greedy decoding."""
    rules: list[Any] = []
    if defaults.repetition_penalty not in (None, 1):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(defaults.repetition_penalty)))
    if size := params.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(size))
    if defaults.suppress_tokens:
        rules.append(transformers.SuppressTokensLogitsProcessor(defaults.suppress_tokens, device))
    return rules


def _sampling_rules(params: SamplingParams, keep: int) -> list[Any]:
    rules: list[Any] = [transformers.TemperatureLogitsWarper(float(params.temperature))]
    if params.top_k:
        rules.append(transformers.TopKLogitsWarper(params.top_k, min_tokens_to_keep=keep))
    if params.top_p < 1:
        rules.append(transformers.TopPLogitsWarper(params.top_p, min_tokens_to_keep=keep))
    return rules


class Rules:
    """What one job's parameters make of logits and of tokens."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        room: int,
        grammar: Grammar | None,
        history: list[int],
        prompt_tokenizer: PromptTokenizer,
        defaults: Any,
        device: str,
    ) -> None:
        self._stop = params.stop
        self._room = room
        self._grammar = grammar
        self._history = history
        self._prompt_tokenizer = prompt_tokenizer
        ends = defaults.eos_token_id
        self.ends = set(ends if isinstance(ends, list) else [ends])
        self._for_text = _text_rules(params, defaults, device)
        # Its own generator, so that a seed gives the same text whatever else is running.
        self._random = torch.Generator(device).manual_seed(seed) if params.temperature >= COLDEST else None
        # A beam must be left a way to go on, beside those to end.
        keep = len(self.ends) + 1 if params.beam_count > 1 else 1
        self._for_all = _sampling_rules(params, keep) if self._random else []
        self.take_likeliest = not (grammar or self._for_text or self._for_all)

    def scores(self, tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
        rules = self._for_text + self._for_all
        if self._grammar:
            barred, is_text = self._grammar(tokens)
            logits = logits.masked_fill(barred, -torch.inf)
            rules = rules if is_text else self._for_all  # The others could bar the only token that may come.
        seen, scores = torch.tensor([self._history + tokens], device=logits.device), logits[None]
        for rule in rules:
            scores = rule(seen, scores)
        return scores[0]

    def draw(self, scores: torch.Tensor, count: int) -> torch.Tensor:
        """The places of so many different scores: the highest, or a sample."""
        if self._random:  # The race of exponentials that `multinomial` runs, without its wait for the device.
            times = torch.empty_like(scores).exponential_(generator=self._random)
            scores = scores - times.clamp_(min=torch.finfo(times.dtype).tiny).log_()
        return scores.argmax(0, keepdim=True) if count == 1 else scores.topk(count).indices

    def reply(self, tokens: list[int]) -> Result | Unfinished:
        ended = bool(tokens) and tokens[-1] in self.ends
        text = self._prompt_tokenizer.decode(tokens[:-1] if ended else tokens).lstrip()
        if stops := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            text, ended = text[: min(stops)], True
        if ended or len(tokens) >= self._room:
            return {"text": text.rstrip(), "finish_reason": "stop" if ended else "length"}
        return Unfinished(self._settled(text.rstrip(HALF_A_CHARACTER)))

    def _settled(self, text: str) -> str:
        """The part that later tokens cannot take back: without what may be the start of a stop string."""
        reach = max(map(len, self._stop), default=0)
        starts = range(max(0, len(text) - reach), len(text))
        return text[: next((at for at in starts if any(x.startswith(text[at:]) for x in self._stop)), None)].rstrip()


class Answer:
    """An answer without beams, which follows a single strand."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.tokens: list[int] = []
        self.strands = [Strand(self.tokens)]

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        return self.rules.draw(self.rules.scores(self.tokens, logits), 1)[0]

    def append(self, token: int) -> Result | Unfinished:
        self.tokens.append(token)
        return self.rules.reply(self.tokens)
