"""Loads the checkpoint, and takes its tower out for the backend where that tower sees whole square tiles."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from framequeue.backends.base import Backend
from framequeue.models.generation.captioner import Captioner, Parts
from framequeue.models.generation.chat import Message
from framequeue.models.generation.params import PromptParams
from framequeue.models.interface import Frames
from framequeue.models.samples import sample_pictures
from framequeue.models.weights import checkpoint_key

if TYPE_CHECKING:
    from framequeue.models.generation.prompt import Prompt

TILED = ("smolvlm", "idefics3")


def default_prompt(kind: str, length: str = "short") -> str:
    """Left to itself, a small model writes until it is cut off, and invents most of that."""
    return f"Describe this {kind} in one sentence." if length == "short" else f"Describe this {kind}."


class ImageText(Captioner):
    keeps_shape = True

    def open(self, folder: Path, backend: Backend) -> Parts:
        import torch
        import transformers

        from framequeue.models.generation.tokenizer import PromptTokenizer
        from framequeue.models.image_text.processing import Processing
        from framequeue.models.image_text.tower import TileTower
        from framequeue.models.loading import load_decoder

        processor = transformers.AutoProcessor.from_pretrained(folder)  # type: ignore[no-untyped-call]
        config = transformers.AutoConfig.from_pretrained(folder)
        tiled = config.model_type in TILED
        self._processing = Processing(processor, config, tiled=tiled, exact=self.entry.precision == "exact")
        self.size = (self._processing.side,) * 2
        if tiled:
            self.resample = "lanczos"
            self.tower = backend.compile(
                "picture tower",
                lambda: TileTower(folder, processor.image_processor),
                sample_pictures(self.size, 8),
                key=checkpoint_key(folder, backend.cache),
            )

        def load() -> Any:
            model = load_decoder(transformers.AutoModelForImageTextToText, folder, self.entry, backend, keep=[])
            if tiled:
                model.model.vision_model = model.model.connector = torch.nn.Identity()
            return model

        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        words = PromptTokenizer(processor.tokenizer, str(processor.chat_template or ""))
        return Parts(load, words, context, config.is_encoder_decoder)

    def prompt(self, media: list[Frames], text: str | None, params: PromptParams) -> "Prompt":
        question = default_prompt(media[0].kind, params.length) if text is None else text
        message = Message(role="user", content=[*range(len(media)), question])
        return self._processing.prompt(media, [message], params.max_tiles)

    def chat(self, media: list[Frames], messages: list[Message], params: PromptParams) -> "Prompt":
        if not self._processing.has_chat:
            return super().chat(media, messages, params)
        return self._processing.prompt(media, messages, params.max_tiles)
