"""Between users' text and tokens."""

import os
import re
from bisect import bisect_left
from itertools import pairwise
from typing import Any, NamedTuple

from framequeue.models.generation.prompt import Prompt
from framequeue.schema.errors import JobError

ZERO_WIDTH_SPACE = "\u200b"


class Continuation(NamedTuple):
    replaces: int  # How many of the prompt's last tokens are cut anew, because the two texts meet inside a word.
    ids: list[int]
    pieces: list[str]  # The text of the last of `ids`, which are those to score. Joined, they are the continuation.


class PromptTokenizer:
    def __init__(self, tokenizer: Any, chat_template: str = "") -> None:
        self.tokenizer = tokenizer
        added = [x for x in tokenizer.added_tokens_decoder.values() if len(x.content.strip()) > 1]
        markers = {x.content for x in added if x.special or x.content in chat_template}
        inside = (f"(?<={re.escape(marker[0])})(?={re.escape(marker[1:])})" for marker in markers)
        self._inside_marker = re.compile("|".join(inside) or "(?!)")

    def escape(self, text: str) -> str:
        """Keeps a user's `<image>` or `</s>` from being read as the model's own marker."""
        return self._inside_marker.sub(ZERO_WIDTH_SPACE, text)

    def encode(self, text: str, *, ends: bool = False) -> list[int]:
        """With `ends`, also the start or end token that the tokenizer puts around a whole text."""
        return list(self.tokenizer(text, add_special_tokens=ends, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True))

    def continuations(self, prompt: Prompt | None, texts: list[str]) -> list[Continuation]:
        """Each text as tokens that go on from the prompt, or that stand alone if there is none."""
        before = prompt.text if prompt else ""
        alone = self.encode(before)
        needs_space = bool(prompt and prompt.awaits_reply and not before[-1:].isspace())
        return [self._continuation(before, alone, " " * (needs_space and not x[0].isspace()), x) for x in texts]

    def _continuation(self, before: str, alone: list[int], space: str, text: str) -> Continuation:
        whole = self.tokenizer(
            before + space + self.escape(text), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = [end - len(before + space) for _, end in whole["offset_mapping"] if end > len(before)]
        if not ends:
            raise JobError("invalid_params", f"the continuation {text!r} has no tokens for this model")
        kept = len(os.path.commonprefix([alone, whole["input_ids"][: -len(ends)]]))  # noqa: RUF071  (not paths)
        escapes = [found.start() + count for count, found in enumerate(self._inside_marker.finditer(text))]
        cuts = [0, *(end - bisect_left(escapes, end) for end in ends[:-1]), len(text)]
        return Continuation(len(alone) - kept, whole["input_ids"][kept:], [text[a:b] for a, b in pairwise(cuts)])
