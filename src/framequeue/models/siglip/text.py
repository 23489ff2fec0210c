"""Text to the token ids that SigLIP was trained on: lower case, and always padded to full length."""

import json
import string
from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from framequeue.jobs.errors import SetupError

WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        self.length = length
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "</s>" in a user's text stays text.
        padding = self._tokenizer.token_to_id(config["pad_token"])
        if padding is None:
            raise SetupError(f"the tokenizer in {folder} lacks its own padding token")
        self._padding = padding
        # SigLIP 1 strips punctuation and SigLIP 2 does not. It is done here, so that a job can turn it off.
        self._strips = config["tokenizer_class"].startswith("Siglip") and "2" not in config["tokenizer_class"]
        if self._strips:
            steps = self._tokenizer.normalizer
            self._tokenizer.normalizer = normalizers.Sequence([x for x in steps if x.normalize_str("!")])
            # Its vocabulary has the markers as ordinary pieces too; a cut inside one keeps it from matching.
            cut = pre_tokenizers.Split(Regex("<(?=/s>|pad>|unk>)"), "merged_with_previous")
            self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([self._tokenizer.pre_tokenizer, cut])

    def encode(self, text: str, keep_punctuation: bool = False) -> tuple[tuple[int, ...], int]:
        """The ids, cut or padded to the model's length, and how many the whole text has."""
        text = text.lower()
        if self._strips and not keep_punctuation:
            text = text.translate(WITHOUT_PUNCTUATION)
        *body, end = self._tokenizer.encode(text).ids
        ids = [*body[: self.length - 1], end]
        return (*ids, *[self._padding] * (self.length - len(ids))), len(body) + 1
