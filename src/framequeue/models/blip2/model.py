"""BLIP-2, with a T5 or an OPT. Its parts load one by one, so that only the language model is quantised or offloaded."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from framequeue.backends.base import Array, Backend
from framequeue.models.generation.captioner import Captioner, Parts
from framequeue.models.generation.params import PromptParams
from framequeue.models.interface import Frames
from framequeue.models.samples import sample_pictures
from framequeue.models.weights import checkpoint_key, read_weight
from framequeue.schema.errors import SetupError

if TYPE_CHECKING:
    from framequeue.models.generation.prompt import Prompt


def _under(prefix: str) -> dict[str, str]:
    return {rf"^{prefix}\.": ""}


def _tower(folder: Path, config: Any, pictures: Any) -> Any:
    import torch
    from transformers import Blip2QFormerModel, Blip2VisionModel

    from framequeue.models.blip2.tower import QueryTower
    from framequeue.models.loading import load_pretrained
    from framequeue.models.pixels import Normalise

    return QueryTower(
        Normalise(pictures.image_mean, pictures.image_std),
        load_pretrained(Blip2VisionModel, folder, config=config.vision_config, key_mapping=_under("vision_model")),
        load_pretrained(Blip2QFormerModel, folder, config=config.qformer_config, key_mapping=_under("qformer")),
        torch.from_numpy(read_weight(folder, "query_tokens")),
    )


class Blip2(Captioner):
    def open(self, folder: Path, backend: Backend) -> Parts:
        import transformers

        from framequeue.models.generation.tokenizer import PromptTokenizer
        from framequeue.models.loading import load_decoder

        config = transformers.AutoConfig.from_pretrained(folder)
        if config.model_type != "blip-2":
            raise SetupError(f"{self.entry.source} is a {config.model_type!r} model, not a 'blip-2' one")
        pictures = transformers.AutoImageProcessor.from_pretrained(folder)
        self.size = (config.vision_config.image_size,) * 2
        self._queries = config.num_query_tokens
        self._projection = [read_weight(folder, f"language_projection.{name}") for name in ("weight", "bias")]
        samples, key = sample_pictures(self.size, 8), checkpoint_key(folder, backend.cache)
        self.tower = backend.compile("picture tower", lambda: _tower(folder, config, pictures), samples, key=key)

        text = config.text_config
        kind = transformers.AutoModelForSeq2SeqLM if text.is_encoder_decoder else transformers.AutoModelForCausalLM
        # T5's `wo` layers meet numbers that overflow the half precision inside the 8-bit kernels.
        options = {"config": text, "key_mapping": _under("language_model"), "keep": ["wo"]}

        def load() -> Any:
            model = load_decoder(kind, folder, self.entry, backend, **options)
            model.generation_config = transformers.GenerationConfig.from_model_config(text)
            return model

        context = getattr(text, "max_position_embeddings", None) or getattr(text, "n_positions", None)
        words = PromptTokenizer(transformers.AutoTokenizer.from_pretrained(folder))
        return Parts(load, words, context, text.is_encoder_decoder)

    def prompt(self, media: list[Frames], text: str | None, params: PromptParams) -> "Prompt":
        """The slots are made here: without placeholders, which old checkpoints lack, transformers drops the picture."""
        from framequeue.models.generation.prompt import Prompt

        pixels = np.concatenate([given.pixels for given in media])
        slots = list(range(len(pixels) * self._queries))
        ids = [0] * len(slots) + self.prompt_tokenizer.encode(text or "", ends=True)
        return Prompt(ids, text or "", pixels=pixels, slots=slots)

    def arrange(self, features: Array) -> Array:
        weight, bias = self._projection
        projected: Array = features @ weight.T + bias
        return projected
