"""Between text with pictures in it and the decoder's tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
import torch

from framequeue.models.generation.answer import Grammar
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.tokenizer import ZERO_WIDTH_SPACE, PromptTokenizer
from framequeue.models.interface import Frames, ImageIds
from framequeue.models.seed.params import CODES_A_PICTURE, PLACEHOLDER, TOKENS_A_PICTURE
from framequeue.schema.errors import SetupError

START, END = "<img>", "</img>"
# Stands for a picture while an answer is written, so that no stop string can match a part of one.
PICTURE = "\ufffc"


def with_placeholders(text: str) -> str:
    """Clients count placeholders against pictures, so one that the model only spelt out is broken up."""
    return text.replace(PLACEHOLDER, f"<{ZERO_WIDTH_SPACE}{PLACEHOLDER[1:]}").replace(PICTURE, PLACEHOLDER)


class Vocabulary(PromptTokenizer):
    def __init__(self, tokenizer: Any, codebook_size: int, decoder_size: int, device: str) -> None:
        super().__init__(tokenizer)
        known = tokenizer.get_vocab()
        names = [START, END, *(f"<img_{code:05d}>" for code in range(codebook_size))]
        if missing := [name for name in names if known.get(name, decoder_size) >= decoder_size]:
            raise SetupError(f"the tokenizer and the decoder do not both have the token {missing[0]}")
        self._start, self._end, *self.code_tokens = (known[name] for name in names)
        self._codes = {token: code for code, token in enumerate(self.code_tokens)}

        # The same tokenizer without its added tokens, so that no text can become a marker.
        whole = tokenizer.backend_tokenizer
        self._plain = tokenizers.Tokenizer(whole.model)
        self._plain.normalizer, self._plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer

        def all_but(*tokens: int) -> torch.Tensor:
            return torch.ones(decoder_size, dtype=torch.bool).index_fill(0, torch.tensor(tokens), False).to(device)

        self._only_start, self._only_end = all_but(self._start), all_but(self._end)
        self._only_codes = all_but(*self.code_tokens)
        self._text_or_start = ~all_but(self._end, *self.code_tokens)
        self._only_text = self._text_or_start | ~self._only_start

    def prompt(self, texts: list[str], pictures: Sequence[Frames | ImageIds]) -> Prompt:
        """A picture stands between each two texts. The codes of one that has only pixels are left as slots."""
        ids = [self.tokenizer.bos_token_id]
        slots: list[int] = []
        for text, picture in zip(texts, pictures, strict=False):
            ids += [*self._encode(text), self._start]
            if isinstance(picture, Frames):
                slots += range(len(ids), len(ids) + CODES_A_PICTURE)
            ids += [self.code_tokens[code] for code in getattr(picture, "ids", [0] * CODES_A_PICTURE)]
            ids.append(self._end)
        pixels = [picture.pixels for picture in pictures if isinstance(picture, Frames)]
        return Prompt(ids + self._encode(texts[-1]), "", pixels=np.concatenate(pixels) if pixels else None, slots=slots)

    def _encode(self, text: str) -> list[int]:
        """Each text gets a space before it from the tokenizer, and one after it would be a token by itself."""
        return list(self._plain.encode(text.strip(" ")).ids)

    def _starts(self, ids: list[int]) -> Iterator[int]:
        return (at for at, token in enumerate(ids) if token == self._start)

    def pictures(self, ids: list[int]) -> list[list[int]]:
        return [[self._codes[token] for token in ids[at + 1 : at + 1 + CODES_A_PICTURE]] for at in self._starts(ids)]

    def decode(self, ids: list[int]) -> str:
        """A picture shows once it has ended."""
        texts, begin = [], 0
        for at in [*self._starts(ids), len(ids)]:
            if begin <= len(ids):
                texts.append(super().decode(ids[begin:at]).replace(PICTURE, ""))
            begin = at + TOKENS_A_PICTURE
        return PICTURE.join(texts)

    def grammar(self, room: int, picture_first: bool) -> Grammar:
        """Lets a picture have exactly its codes, and start only where the answer has room for its end."""

        def barred(tokens: list[int]) -> tuple[torch.Tensor, bool]:
            if picture_first and not tokens:
                return self._only_start, False
            if self._start in (last := tokens[-1 - CODES_A_PICTURE :]):
                written = len(last) - 1 - last.index(self._start)
                return self._only_end if written == CODES_A_PICTURE else self._only_codes, False
            return self._text_or_start if room - len(tokens) >= TOKENS_A_PICTURE else self._only_text, True

        return barred
