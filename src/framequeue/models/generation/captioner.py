"""What the captioning families share. Each supplies its weights, its prompts and its way of seeing."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from framequeue.backends.base import Array, Backend, Forward
from framequeue.backends.fixed_sizes import forward_parts
from framequeue.models.generation.chat import Message
from framequeue.models.generation.params import CaptionParams, PromptParams, ScoreParams
from framequeue.models.interface import Frames, Model, Params, Request
from framequeue.models.weights import checkpoint_folder, checkpoint_key
from framequeue.schema.errors import JobError, SetupError, explain

if TYPE_CHECKING:
    from framequeue.models.generation.prompt import Prompt
    from framequeue.models.generation.scheduler import Generation, Reply
    from framequeue.models.generation.tokenizer import PromptTokenizer


class Options(BaseModel):
    """The `options` of a catalog entry."""

    model_config = ConfigDict(extra="forbid")

    context: PositiveInt | None = None
    device_gb: PositiveFloat | None = None


class Parts(NamedTuple):
    load: Callable[[], Any]  # Gives a transformers model that generates. A start from a compiled graph may not need it.
    prompt_tokenizer: "PromptTokenizer"
    context: int | None
    has_encoder: bool


class Captioner(Model):
    tasks: ClassVar[Mapping[str, type[Params]]] = {"caption": CaptionParams, "score": ScoreParams}
    options_class: ClassVar[type[Options]] = Options

    tower: Forward
    """From a prompt's `pixels` to [pictures, tokens, width]. A model that encodes pictures itself has none."""

    @abstractmethod
    def open(self, folder: Path, backend: Backend) -> Parts:
        """Sets `size` and `tower`, and says how to load the rest."""

    @abstractmethod
    def prompt(self, media: list[Frames], text: str | None, params: PromptParams) -> "Prompt":
        """`text` is the user's, escaped; None asks for a description."""

    def chat(self, media: list[Frames], messages: list[Message], params: PromptParams) -> "Prompt":
        """As `prompt`, for a family that knows conversations."""
        raise JobError("invalid_params", f"{self.entry.name} has no chat: ask one question, with a picture or a video")

    def arrange(self, features: Array) -> Array:
        """From the tower's output for one prompt, in the order of its `layout`, to the embeddings of its slots."""
        return features

    def decoder_folders(self, folder: Path) -> list[Path]:
        """All that its decoder is loaded from."""
        return [folder]

    def _decoder_key(self, folder: Path, backend: Backend) -> str:
        weights = [checkpoint_key(x, backend.cache) for x in self.decoder_folders(folder)]
        return repr([type(self).__name__, version("transformers"), *weights])

    def load(self, backend: Backend) -> None:
        from framequeue.models.generation.startup import start_scheduler
        from framequeue.models.loading import check_extras, is_plain

        try:
            self.options: Any = self.options_class.model_validate(self.entry.options)
        except ValidationError as error:
            raise SetupError(f"model {self.entry.name}: {explain(error, 'options')}") from error
        check_extras(self.entry)  # Before a download that may take an hour.
        folder = checkpoint_folder(self.entry, backend.report)
        if is_plain(self.entry):
            backend.expect_step(self._decoder_key(folder, backend))
        parts = self.open(folder, backend)
        self.prompt_tokenizer = parts.prompt_tokenizer
        if not (context := self.options.context or parts.context):
            raise SetupError(f"model {self.entry.name}: set the length of its context, as `options.context`")
        self.facts["context"] = self._context = context
        # Whether an answer goes on from the prompt's own tokens, and so shares the context with them.
        self._sees_prompt = not parts.has_encoder
        # `open` may have downloaded more of the weights.
        key = self._decoder_key(folder, backend) if is_plain(self.entry) else ""
        self._scheduler = start_scheduler(self, parts, context, key, backend)

    def see(self, prompts: list["Prompt"]) -> None:
        """Encodes the pictures of all the prompts in one pass, and lets go of their pixels."""
        import torch

        unseen = [(prompt, prompt.pixels) for prompt in prompts if prompt.pixels is not None]
        if not unseen:
            return
        encoded = forward_parts(self.tower, [pixels for _, pixels in unseen])
        shares = np.split(encoded, np.cumsum([len(pixels) for _, pixels in unseen]))
        for (prompt, _), share in zip(unseen, shares, strict=False):
            features = self.arrange(share[prompt.layout] if prompt.layout else share)
            prompt.visual, prompt.pixels = torch.from_numpy(features.reshape(len(prompt.slots), -1)), None

    def room_after(self, length: int, advice: str, least: int = 1) -> int:
        """How many tokens can follow a prompt of that length."""
        room = self._context - length if self._sees_prompt else self._context
        if length > self._context or room < least:
            message = f"the prompt has {length} tokens with its pictures, and the model's context is {self._context}"
            raise JobError("prompt_too_long", f"{message}; shorten it, or {advice}")
        return room

    def prepare(self, request: Request) -> "Generation":
        from framequeue.models.generation.scheduler import Generation

        params, media = request.params, request.media
        if len(media) > 1 and any(given.kind == "video" for given in media):
            raise JobError("invalid_input", f"{request.task} takes pictures, or one video; send a job for each video")
        if isinstance(params, CaptionParams) and params.messages:
            prompt = self.chat(
                media, [message.escaped(self.prompt_tokenizer.escape) for message in params.messages], params
            )
        else:
            prompt = self.prompt(
                media, None if params.prompt is None else self.prompt_tokenizer.escape(params.prompt), params
            )
        room = self.room_after(length := len(prompt.ids), "ask for fewer frames or tiles")
        if isinstance(params, CaptionParams):
            return Generation(params, prompt, min(room, params.max_new_tokens), params.chosen_seed())
        choices = self.prompt_tokenizer.continuations(prompt if self._sees_prompt else None, params.continuations)
        for index, choice in enumerate(choices):
            if (added := len(choice.ids) - choice.replaces) > room:
                message = f"continuation {index} has {added} tokens and the prompt {length}"
                raise JobError("prompt_too_long", f"{message}; the model's context is {self._context}")
        return Generation(params, prompt, choices=choices)

    def run(self, batch: list["Generation"]) -> Sequence["Reply"]:
        return self._scheduler.step(batch)
