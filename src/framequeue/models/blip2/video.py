"""The video model that puts an EVA ViT and a Q-Former before Mistral, from a user's folder."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from framequeue.backends.base import Array, Backend, Forward
from framequeue.models.generation.captioner import Captioner, Options, Parts
from framequeue.models.generation.params import PromptParams
from framequeue.models.interface import Frames, evenly
from framequeue.models.samples import sample_pictures
from framequeue.models.weights import checkpoint_key
from framequeue.schema.errors import JobError, SetupError

if TYPE_CHECKING:
    from framequeue.backends.neuron.backend import NeuronBackend
    from framequeue.models.generation.prompt import Prompt

DESCRIBE = "Please describe this video in detail."
CONTEXT = 4096
SMALL_WEIGHTS = "inf2_weights"
USUAL_TEXT = 320  # Tokens of a short prompt and a whole answer.
TILE = 128  # Neuron multiplies in blocks of this many.


class VideoOptions(Options):
    frames: int = Field(10, ge=1)
    repeats: int = Field(7, ge=1)
    mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    video_start: str = "<vi_start>"
    video_end: str = "<vi_end>"
    template: str = Field("<s>[INST] {video}\n{prompt} [/INST]", pattern=r"(?s)\{video\}.*\{prompt\}")


def _small_weights(folder: Path, name: str, *keys: str) -> list[Any]:
    import torch

    file = folder / SMALL_WEIGHTS / f"{name}.pth"
    if not file.is_file():
        raise SetupError(f"there is no {file}")
    weights = torch.load(file, map_location="cpu", weights_only=True)
    if missing := [key for key in keys if key not in weights]:
        raise SetupError(f"{file} lacks the weight {missing[0]}")
    return [weights[key].detach().float() for key in keys]


def _tower(folder: Path, options: VideoOptions) -> Any:
    from transformers import Blip2QFormerModel, Blip2VisionModel

    from framequeue.models.blip2.tower import QueryTower
    from framequeue.models.loading import load_pretrained
    from framequeue.models.pixels import Normalise

    vision = load_pretrained(Blip2VisionModel, folder / "vision")
    # The LayerNorm after the ViT is the vision model's own last one, not a second.
    weight, bias = _small_weights(folder, "ln_state_dict", "weight", "bias")
    vision.post_layernorm.load_state_dict({"weight": weight, "bias": bias})
    qformer = load_pretrained(Blip2QFormerModel, folder / "qformer")
    (queries,) = _small_weights(folder, "query_tokens", "query_tokens")
    return QueryTower(Normalise(options.mean, options.std), vision, qformer, queries)


def _tokenizer(folder: Path) -> Any:
    import transformers

    saved_by_5 = "backend" in json.loads((folder / "tokenizer_config.json").read_bytes())
    if saved_by_5 and transformers.__version__.startswith("4."):  # The Neuron image's cannot read that config.
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))  # type: ignore[no-untyped-call]
    return transformers.AutoTokenizer.from_pretrained(folder)


class QFormerVideo(Captioner):
    options_class = VideoOptions

    def open(self, folder: Path, backend: Backend) -> Parts:
        from framequeue.backends.neuron.backend import NeuronBackend
        from framequeue.models.blip2.traced import has_graphs
        from framequeue.models.generation.tokenizer import PromptTokenizer

        options: VideoOptions = self.options
        neuron = backend if isinstance(backend, NeuronBackend) else None
        traced = neuron and has_graphs(folder / SMALL_WEIGHTS)
        missing = [name for name in ("vision", "qformer") if not (folder / name / "config.json").is_file()]
        if missing and not traced:
            raise SetupError(f"{folder} needs the saved transformers model {missing[0]}/ beside the Mistral weights")
        tokenizer = _tokenizer(folder)
        for name in ("video_start", "video_end"):
            if getattr(options, name) not in tokenizer.get_vocab():
                known = ", ".join(list(tokenizer.get_added_vocab())[-8:])
                raise SetupError(f"the tokenizer has no {getattr(options, name)}; set options.{name} (it has {known})")
        (positions,) = _small_weights(folder, "frame_position_encoding", "weight")
        if options.frames > len(positions):
            raise SetupError(f"options.frames is {options.frames}, and the weights have {len(positions)} positions")
        self._positions = positions[: options.frames, None].numpy()
        self._projection = [x.numpy() for x in _small_weights(folder, "projector", "weight", "bias")]
        self._queries = _small_weights(folder, "query_tokens", "query_tokens")[0].shape[1]

        self.tower = self._traced_tower(folder, neuron) if neuron and traced else self._compiled_tower(folder, backend)

        def load() -> Any:
            (table,) = _small_weights(folder, "embed_tokens", "weight")
            return self._neuron_decoder(folder, table, neuron) if neuron else self._decoder(folder, table, backend)

        words = PromptTokenizer(tokenizer, options.video_start + options.video_end + options.template)
        return Parts(load, words, CONTEXT, has_encoder=False)

    def decoder_folders(self, folder: Path) -> list[Path]:
        return [folder, folder / SMALL_WEIGHTS]

    def _compiled_tower(self, folder: Path, backend: Backend) -> Forward:
        options = self.options
        self.size = (json.loads((folder / "vision" / "config.json").read_bytes()).get("image_size", 224),) * 2
        parts = [checkpoint_key(folder / x, backend.cache) for x in ("vision", "qformer", SMALL_WEIGHTS)]
        key = repr([options.mean, options.std, *parts])
        return backend.compile("picture tower", lambda: _tower(folder, options), sample_pictures(self.size, 8), key=key)

    def _traced_tower(self, folder: Path, backend: "NeuronBackend") -> Forward:
        from framequeue.models.blip2.traced import SIZE, traced_tower
        from framequeue.models.pixels import Normalise

        self.size = (SIZE, SIZE)
        normalise = Normalise(self.options.mean, self.options.std)
        norm = _small_weights(folder, "ln_state_dict", "weight", "bias")
        (queries,) = _small_weights(folder, "query_tokens", "query_tokens")
        return traced_tower(backend, folder / SMALL_WEIGHTS, normalise, norm, queries)

    def _decoder(self, folder: Path, table: Any, backend: Backend) -> Any:
        import torch
        import transformers

        from framequeue.models.loading import load_decoder

        model = load_decoder(transformers.AutoModelForCausalLM, folder, self.entry, backend, keep=[])
        if table.shape != (shape := model.get_input_embeddings().weight.shape):
            raise SetupError(f"embed_tokens.pth has the shape {list(table.shape)}, and the decoder {list(shape)}")
        model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table.to(backend.device, model.dtype)))  # type: ignore[no-untyped-call]
        return model

    def _neuron_decoder(self, folder: Path, table: Any, backend: "NeuronBackend") -> Any:
        from transformers import GenerationConfig

        from framequeue.backends.neuron.mistral_weights import Checkpoint
        from framequeue.models.generation.slots import Compiled

        checkpoint, context = Checkpoint(folder, table), self.options.context or CONTEXT
        usual = self.options.frames * self.options.repeats * self._queries + USUAL_TEXT
        lengths = sorted({min(context, math.ceil(usual / TILE) * TILE), context})
        defaults = GenerationConfig.from_model_config(checkpoint.config)
        if (folder / "generation_config.json").is_file():
            defaults = GenerationConfig.from_pretrained(folder)
        return Compiled(backend.mistral(checkpoint, lengths), defaults)

    def prompt(self, media: list[Frames], text: str | None, params: PromptParams) -> "Prompt":
        from framequeue.models.generation.prompt import Prompt

        options, (video, *more) = self.options, media
        if more:
            raise JobError("invalid_input", f"{self.entry.name} takes one input; send a video's pictures as `frames`")
        before, _, after = options.template.partition("{video}")
        before += options.video_start
        text = before + options.video_end + after.replace("{prompt}", DESCRIBE if text is None else text)
        ids, start = self.prompt_tokenizer.encode(text), len(self.prompt_tokenizer.encode(before))
        count = options.frames * options.repeats * self._queries
        # A frame that stands in several places is encoded once.
        shown, layout = np.unique(evenly(range(len(video.pixels)), options.frames), return_inverse=True)
        ids[start:start] = [0] * count
        return Prompt(ids, text, True, video.pixels[shown], list(range(start, start + count)), layout.tolist())

    def arrange(self, features: Array) -> Array:
        weight, bias = self._projection
        return np.repeat((features + self._positions) @ weight.T + bias, self.options.repeats, axis=0)
