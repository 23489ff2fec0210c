"""Text to the token ids that SigLIP was trained on: lower case, and always padded to full length."""

import json
import string
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from framequeue.backends.artifacts import Artifact
from framequeue.backends.base import Array
from framequeue.models.samples import SAMPLE_TEXTS
from framequeue.schema.errors import SetupError

WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        self.length = length
        self._folder = folder
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._pad_token = config["pad_token"]
        # SigLIP 1 strips punctuation and SigLIP 2 does not. It is done here, so that a job can turn it off.
        self._strips = config["tokenizer_class"].startswith("Siglip") and "2" not in config["tokenizer_class"]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Read at the first text: SigLIP 2's takes longer than both towers do, and pictures need none."""
        tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "</s>" in a user's text stays text.
        if (padding := tokenizer.token_to_id(self._pad_token)) is None:
            raise SetupError(f"the tokenizer in {self._folder} lacks its own padding token")
        self._padding = padding
        if self._strips:
            tokenizer.normalizer = normalizers.Sequence([x for x in tokenizer.normalizer if x.normalize_str("!")])
            # Its vocabulary has the markers as ordinary pieces too; a cut inside one keeps it from matching.
            cut = pre_tokenizers.Split(Regex("<(?=/s>|pad>|unk>)"), "merged_with_previous")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, cut])
        return tokenizer

    def samples(self, cache: Path, key: str) -> Array:
        """The ids of the sample texts, which a checkpoint's first start works out. That also proves its tokenizer."""

        def make(folder: Path) -> None:
            np.save(folder / "ids.npy", [self.encode(text)[0] for text in SAMPLE_TEXTS])

        artifact = Artifact(cache / "samples", "ids", {"checkpoint": key, "texts": SAMPLE_TEXTS})
        return np.asarray(np.load(artifact.ensure(make, lambda step: None) / "ids.npy"))

    def encode(self, text: str, keep_punctuation: bool = False) -> tuple[tuple[int, ...], int]:
        """The ids, cut or padded to the model's length, and how many the whole text has."""
        text = text.lower()
        if self._strips and not keep_punctuation:
            text = text.translate(WITHOUT_PUNCTUATION)
        *body, end = self._tokenizer.encode(text).ids
        ids = [*body[: self.length - 1], end]
        return (*ids, *[self._padding] * (self.length - len(ids))), len(body) + 1
