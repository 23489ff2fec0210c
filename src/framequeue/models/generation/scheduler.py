"""Continuous batching: at each step, waiting jobs join, every answer gains a token, and finished ones leave.

transformers' own continuous batching takes token ids only, so it can carry neither pictures nor an encoder's output.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from framequeue.backends.base import Backend, Step
from framequeue.models.generation.answer import Answer, Grammar, Rules, Strand
from framequeue.models.generation.beams import Beams
from framequeue.models.generation.language_model import LanguageModel
from framequeue.models.generation.params import SamplingParams, ScoreParams
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.running import SharedCacheRows, rows_for, swap_out
from framequeue.models.generation.scoring import log_probabilities
from framequeue.models.generation.tokenizer import Continuation, PromptTokenizer
from framequeue.models.interface import Result, Unfinished
from framequeue.schema.errors import JobError

Reply = Result | Unfinished | JobError


@dataclass(eq=False)
class Generation:
    params: SamplingParams | ScoreParams
    prompt: Prompt
    room: int = 0  # The most tokens that its answer may have.
    seed: int = 0
    choices: list[Continuation] = field(default_factory=list)
    grammar: Grammar | None = None
    tokens: list[int] = field(default_factory=list)  # Of its answer, once that has ended.

    @property
    def rows(self) -> int:
        return self.params.beam_count if isinstance(self.params, SamplingParams) else 1


def _not_a_number() -> JobError:
    return JobError("model_error", 'the model gave NaN for this job; try `precision = "exact"` in its catalog entry')


@dataclass(eq=False)
class Scheduler:
    _decoder: LanguageModel
    _prompt_tokenizer: PromptTokenizer
    _see: Callable[[list[Prompt]], None]
    _backend: Backend
    _replay: Callable[[Step], Step] | None
    _cache_tokens: int

    def __post_init__(self) -> None:
        self._most_rows = math.inf
        self._clear()

    def _clear(self) -> None:
        self._batch = rows_for(self._decoder, self._replay)
        self._rows: list[Strand] = []
        self._answers: dict[Generation, Answer | Beams] = {}

    @torch.inference_mode()
    def step(self, jobs: list[Generation]) -> list[Reply]:
        """A job that was in the last step and is not in this one has been canceled."""
        try:
            self._drop(set(self._answers) - set(jobs))
            replies = self._advance() | self._admit([job for job in jobs if job not in self._answers])
            ended = {job for job, reply in replies.items() if not isinstance(reply, Unfinished)}
            self._drop(ended & self._answers.keys())  # A score never joins the batch.
            self._most_rows += sum(job.rows for job in ended)
        except Exception:
            # The cause may be memory. The jobs start again with their seeds, fewer at a time.
            self._most_rows = max(1, len(self._rows) // 2)
            self._clear()
            raise
        return [replies.get(job, Unfinished()) for job in jobs]

    def _drop(self, jobs: set[Generation]) -> None:
        strands = {strand for job in jobs for strand in self._answers.pop(job).strands}
        for row in reversed(range(len(self._rows))):
            if self._rows[row] in strands:
                swap_out(self._rows, row)
                self._batch.remove(row)

    def _advance(self) -> dict[Generation, Reply]:
        if not self._rows:
            return {}
        return self._append(list(self._answers), self._batch.step([strand.tokens[-1] for strand in self._rows]))

    def _append(self, jobs: list[Generation], logits: torch.Tensor) -> dict[Generation, Reply]:
        """`logits` are for the last rows, which are these jobs'."""
        places = {strand: place for place, strand in enumerate(self._rows[-len(logits) :])}
        answers = {job: self._answers[job] for job in jobs}
        best, tokens = logits.max(-1)
        for answer in answers.values():
            if isinstance(answer, Answer) and not answer.rules.take_likeliest:
                tokens[places[answer.strands[0]]] = answer.choose(logits[places[answer.strands[0]]])
        chosen = tokens.where(best.isfinite(), -1).tolist()
        replies: dict[Generation, Reply] = {}
        for job, answer in answers.items():
            own = [places[strand] for strand in answer.strands]
            if any(chosen[place] < 0 for place in own):
                replies[job] = _not_a_number()
                continue
            reply = answer.append(chosen[own[0]]) if isinstance(answer, Answer) else self._branch(answer, logits[own])
            if not isinstance(reply, Unfinished):
                job.tokens = answer.tokens
                reply |= {"usage": {"prompt_tokens": len(job.prompt.ids), "completion_tokens": len(job.tokens)}}
            replies[job] = reply
        return replies

    def _branch(self, beams: Beams, logits: torch.Tensor) -> Result | Unfinished:
        reply = beams.extend(logits)
        if beams.forks:
            assert isinstance(self._batch, SharedCacheRows), "beams need a cache of plain keys and values"
            sources, targets = (list(map(self._rows.index, strands)) for strands in zip(*beams.forks, strict=True))
            self._batch.copy(sources, targets, len(beams.strands[0].tokens) - 1)
        return reply

    def _joining(self, waiting: list[Generation]) -> list[Generation]:
        """In order, while memory lasts. Only enough to keep the device busy, since running answers wait meanwhile."""
        joining: list[Generation] = []
        pictures = 0
        for job in waiting:
            together = [*self._answers, *joining, job]
            rows = sum(x.rows for x in together)
            tokens = rows * max(len(x.prompt.ids) + x.room for x in together)
            crowded = rows > min(self._most_rows, self._decoder.most_rows) or tokens > self._cache_tokens
            if pictures >= self._backend.busy_rows or (crowded and len(together) > 1):
                break
            joining.append(job)
            pictures += 1 if job.prompt.pixels is None else len(job.prompt.pixels)
        return joining

    def _admit(self, waiting: list[Generation]) -> dict[Generation, Reply]:
        joining = self._joining(waiting)
        self._see([job.prompt for job in joining])
        replies: dict[Generation, Reply] = {}
        alike = defaultdict(list)
        for job in joining:
            if isinstance(job.params, ScoreParams):
                replies[job] = self._score(job, job.params)
                continue
            decoder = self._decoder
            setting = (decoder.history(job.prompt), self._prompt_tokenizer, decoder.generation_config, decoder.device)
            rules = Rules(job.params, job.seed, job.room, job.grammar, *setting)
            self._answers[job] = Answer(rules) if job.rows == 1 else Beams(rules, job.rows)
            # Prompts of one length are read together, with no padding.
            alike[len(job.prompt.ids) if self._decoder.shares_steps and not job.prompt.extras else job].append(job)
        for group in alike.values():
            read = self._decoder.read([job.prompt for job in group], len(group[0].prompt.ids))
            if any(job.rows > 1 for job in group):
                read.repeat([job.rows for job in group])
            self._batch.add(read)
            self._rows += [strand for job in group for strand in self._answers[job].strands]
            replies |= self._append(group, read.logits)
        return replies

    def _score(self, job: Generation, params: ScoreParams) -> Reply:
        rows = log_probabilities(self._decoder, job.prompt, job.choices, self._cache_tokens, self._backend.report)
        if not all(math.isfinite(sum(row)) for row in rows):
            return _not_a_number()
        scored = zip(params.continuations, job.choices, rows, strict=True)
        return {
            "scores": [
                {"continuation": text, "logprob": sum(row), "tokens": choice.pieces, "logprobs": row}
                for text, choice, row in scored
            ]
        }
