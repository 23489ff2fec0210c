"""How likely each of several continuations of one prompt is."""

from collections.abc import Callable

import torch

from framequeue.models.generation.language_model import LanguageModel
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.tokenizer import Continuation

LOGITS_A_PASS = 512  # Positions: each has a number for every token of the vocabulary.


def log_probabilities(
    decoder: LanguageModel,
    prompt: Prompt,
    choices: list[Continuation],
    cache_tokens: int,
    report: Callable[[str], None],
) -> list[list[float]]:
    """For each choice, those of its pieces. The prompt, and so its picture, is read once for all."""
    shared = len(prompt.ids) - max(choice.replaces for choice in choices)
    read = decoder.read([prompt], shared)
    tails = [prompt.ids[shared : len(prompt.ids) - choice.replaces] + choice.ids for choice in choices]
    longest = max(map(len, tails))
    rows = max(1, min(LOGITS_A_PASS // longest, cache_tokens // (shared + longest))) if decoder.shares_steps else 1
    scores = []
    for start in range(0, len(tails), rows):
        group = [torch.tensor(tail) for tail in tails[start : start + rows]]
        # Padding goes on the right, where no token that is scored can see it.
        ids = torch.nn.utils.rnn.pad_sequence(group, batch_first=True)
        logits = read.logits.expand(len(ids), 1, -1)
        if ids.shape[1] > 1:
            logits = torch.cat([logits, decoder.go_on(read, ids[:, :-1])], 1)
        scores += logits.log_softmax(-1).gather(2, ids[..., None].to(logits.device))[..., 0].tolist()
        report("running")
    return [row[len(tail) - len(x.pieces) : len(tail)] for row, tail, x in zip(scores, tails, choices, strict=True)]
