"""Beam search, with the defaults of transformers' `generate`: an ended answer is judged by its mean log-probability."""

import math
import os
from typing import NamedTuple

import torch

from framequeue.models.generation.answer import Rules, Strand
from framequeue.models.interface import Result, Unfinished


class Branch(NamedTuple):
    parent: Strand
    tokens: list[int]
    score: float


class FinishedBeam(NamedTuple):
    mean: float
    tokens: list[int]
    result: Result


class Beams:
    def __init__(self, rules: Rules, count: int) -> None:
        self._rules = rules
        # Best first. One with no score only holds its row, for when there are branches enough.
        self.strands = [Strand(score=-math.inf if number else 0) for number in range(count)]
        self.forks: list[tuple[Strand, Strand]] = []  # After a step: whose past the batch must copy to whom.
        self.tokens: list[int] = []  # Of the best ended answer.
        self._ended: list[FinishedBeam] = []

    def extend(self, logits: torch.Tensor) -> Result | Unfinished:
        """`logits` has a row for each of `strands`."""
        count, growing = len(self.strands), []
        for rank, branch in enumerate(self._branches(logits)):
            if isinstance(reply := self._rules.reply(branch.tokens), Unfinished):
                growing.append(branch)
            elif rank < count:
                self._ended.append(FinishedBeam(branch.score / len(branch.tokens), branch.tokens, reply))
        self._ended = sorted(self._ended, key=lambda ended: -ended.mean)[:count]
        self.tokens = self._ended[0].tokens if self._ended else []
        bar = self._ended[-1].mean if len(self._ended) == count else -math.inf
        if not growing or growing[0].score / len(growing[0].tokens) <= bar:
            self.forks = []
            return self._ended[0].result
        self._follow(growing[:count])
        contenders = [x.tokens for x in growing[:count]] + [x.tokens for x in self._ended[:1]]
        return self._rules.reply(list(os.path.commonprefix(contenders)))  # noqa: RUF071  (not paths)

    def _branches(self, logits: torch.Tensor) -> list[Branch]:
        """Best first, and so many that enough go on even if each strand also ends in every way."""
        totals = torch.full_like(logits, -math.inf)
        for total, strand, row in zip(totals, self.strands, logits.log_softmax(-1), strict=True):
            if strand.score > -math.inf:
                total.copy_(self._rules.scores(strand.tokens, row) + strand.score)
        places = self._rules.draw(totals.view(-1), (1 + len(self._rules.ends)) * len(self.strands))
        branches = []
        for place, score in zip(places.tolist(), totals.view(-1)[places].tolist(), strict=True):
            if score > -math.inf:
                number, token = divmod(place, logits.shape[1])
                branches.append(Branch(parent := self.strands[number], [*parent.tokens, token], score))
        return sorted(branches, key=lambda branch: -branch.score)

    def _follow(self, branches: list[Branch]) -> None:
        """A parent's best branch keeps its row. The others take the rows of strands that have none."""
        parents = {branch.parent for branch in branches}
        spare = [strand for strand in self.strands if strand not in parents]
        self.strands, self.forks = [], []
        for parent, tokens, score in branches:
            strand = spare.pop() if parent in self.strands else parent
            if strand is not parent:
                self.forks.append((parent, strand))
            strand.tokens, strand.score = tokens, score
            self.strands.append(strand)
        for strand in spare:
            strand.tokens, strand.score = branches[0].tokens, -math.inf
        self.strands += spare
