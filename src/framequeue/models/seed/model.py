"""Loads SEED-LLaMA's parts, and moves each job from one to the next."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from framequeue.backends.base import Backend
from framequeue.models.generation.captioner import Captioner, Parts
from framequeue.models.generation.params import PromptParams
from framequeue.models.interface import Frames, ImageIds, Params, Request, Unfinished
from framequeue.models.seed.options import SeedOptions
from framequeue.models.seed.params import (
    PLACEHOLDER,
    TOKENS_A_PICTURE,
    DetokenizeParams,
    GenerateParams,
    TokenizeParams,
    check_ids,
)
from framequeue.models.seed.turn import Turn
from framequeue.models.weights import checkpoint_folder, other_folder
from framequeue.schema.errors import SetupError

if TYPE_CHECKING:
    from framequeue.models.generation.prompt import Prompt
    from framequeue.models.generation.scheduler import Reply

log = logging.getLogger(__name__)

QUANTIZER, VIT = "seed_quantizer.pt", "eva_vit_g.pth"
TOKENIZER_FILES = ["*.json", "tokenizer.model", QUANTIZER, VIT]


class SeedLlama(Captioner):
    tasks: ClassVar[Mapping[str, type[Params]]] = {
        "generate": GenerateParams,
        "tokenize": TokenizeParams,
        "detokenize": DetokenizeParams,
    }
    options_class = SeedOptions
    options: SeedOptions
    resample = "bilinear"

    def load(self, backend: Backend) -> None:
        from framequeue.models.loading import require

        require(self.entry, "pictures", "diffusers", "accelerate", "sentencepiece")
        self._backend = backend
        super().load(backend)

    def open(self, folder: Path, backend: Backend) -> Parts:
        import transformers

        from framequeue.models.loading import load_decoder
        from framequeue.models.seed.vocabulary import Vocabulary

        tokenizer_folder = other_folder(self.entry, self.options.tokenizer, TOKENIZER_FILES, backend.report)
        self._open_pictures(tokenizer_folder, backend)
        if not (safe := any(folder.glob("*.safetensors"))):  # transformers reads these with `weights_only`.
            checkpoint_folder(self.entry, backend.report, ["pytorch_model*.bin"])
        kind, config = transformers.LlamaForCausalLM, transformers.LlamaConfig.from_pretrained(folder)
        load = partial(load_decoder, kind, folder, self.entry, backend, keep=[], use_safetensors=safe)
        tokenizer = transformers.LlamaTokenizer.from_pretrained(tokenizer_folder)
        self._vocabulary = Vocabulary(tokenizer, self.options.sizes.codebook_size, config.vocab_size, backend.device)
        return Parts(load, self._vocabulary, config.max_position_embeddings, has_encoder=False)

    def _open_pictures(self, folder: Path, backend: Backend) -> None:
        import torch

        from framequeue.models.seed import painter, quantizer
        from framequeue.models.seed.placement import Placement

        options, device = self.options, backend.second_device
        self.size = (options.sizes.image_size,) * 2
        backend.report("reading the picture tokenizer")
        vit = self.entry.home / Path(options.vit).expanduser() if options.vit else folder / VIT
        self._encoder, embedder = quantizer.load_quantizer(
            quantizer.read_weights(folder / QUANTIZER, vit), options.sizes
        )
        self._encoder_placement = Placement([self._encoder], device, options.offload)

        unclip = other_folder(self.entry, options.unclip, painter.FILES, backend.report)
        backend.report("reading the unCLIP pipeline")
        halved = device != "cpu" and self.entry.precision != "exact"
        pipeline = painter.load_pipeline(unclip, torch.float16 if halved else torch.float32)
        if (width := pipeline.image_normalizer.mean.shape[1]) != (ours := options.sizes.image_embed_width):
            raise SetupError(
                f"{options.unclip} draws vectors of {width} numbers, and the picture tokenizer's have {ours}"
            )
        self._painter = painter.Painter(embedder, pipeline, device, options.offload, options.steps, self._alive)
        backend.precisions |= {"picture tokenizer": "torch-fp32", "unCLIP": "torch-fp16" if halved else "torch-fp32"}

    def _alive(self) -> None:
        self._backend.report("running")

    def prompt(self, media: list[Frames], text: str | None, params: PromptParams) -> "Prompt":
        """For the samples that the decoder is tried on at load."""
        return self._worded(f"{PLACEHOLDER} What is this?", media, raw=False)

    def _worded(self, text: str, pictures: Sequence[Frames | ImageIds], *, raw: bool) -> "Prompt":
        texts = text.split(PLACEHOLDER)
        if not raw:
            before, _, after = self.options.template.partition("{prompt}")
            texts[0] = before + texts[0]
            texts[-1] += after
        return self._vocabulary.prompt(texts, pictures)

    def see(self, prompts: list["Prompt"]) -> None:
        """Writes the codes of all the prompts' pictures into their slots, in one visit to the device."""
        import torch

        unseen = [(prompt, prompt.pixels) for prompt in prompts if prompt.pixels is not None]
        if not unseen:
            return
        codes = []
        with self._encoder_placement.at_work():
            for pixels in torch.split(torch.from_numpy(np.concatenate([x for _, x in unseen])), self.entry.batch_size):
                codes += self._encoder(pixels.to(self._encoder_placement.device)).flatten().tolist()
                self._alive()
        places = ((prompt, slot) for prompt, _ in unseen for slot in prompt.slots)
        for (prompt, slot), code in zip(places, codes, strict=True):
            prompt.ids[slot] = self._vocabulary.code_tokens[code]
        for prompt, _ in unseen:
            prompt.pixels = None

    def prepare(self, request: Request) -> Any:
        from framequeue.models.generation.scheduler import Generation

        params, pictures = request.params, [given for given in request.inputs if not isinstance(given, str)]
        for index, given in enumerate(pictures):
            if isinstance(given, ImageIds):
                check_ids(index, given.ids, self.options.sizes.codebook_size)
        if not isinstance(params, GenerateParams):
            turn = Turn(self._worded(PLACEHOLDER * len(pictures), pictures, raw=True))
            if isinstance(params, DetokenizeParams):
                turn.seed, turn.wanted = params.chosen_seed(), self._vocabulary.pictures(turn.prompt.ids)
            return turn
        prompt, seed = self._worded(params.prompt, pictures, raw=params.raw), params.chosen_seed()
        least = TOKENS_A_PICTURE if params.force_image else 1
        room = min(params.max_new_tokens, self.room_after(len(prompt.ids), f"leave room for {least} more", least))
        grammar = self._vocabulary.grammar(room, params.force_image)
        return Turn(prompt, Generation(params, prompt, room, seed, grammar=grammar), seed=seed, wanted=[])

    def run(self, batch: list[Any]) -> Sequence["Reply"]:
        self.see([turn.prompt for turn in batch])
        for turn in batch:
            if turn.wanted is None:
                turn.result = {"image_ids": self._vocabulary.pictures(turn.prompt.ids)}
        self._write([turn for turn in batch if turn.job])
        self._draw(batch)
        return [turn.reply() for turn in batch]

    def _write(self, turns: list[Turn]) -> None:
        from framequeue.models.seed.vocabulary import PICTURE, with_placeholders

        jobs = [turn.job for turn in turns if turn.job]
        for turn, job, reply in zip(turns, jobs, self._scheduler.step(jobs), strict=True):
            if isinstance(reply, Unfinished):
                turn.text = with_placeholders(reply.text)
                continue
            turn.job, turn.result, turn.beside = None, reply, set(jobs)
            if isinstance(reply, dict):
                turn.text = with_placeholders(reply["text"])
                turn.wanted = self._vocabulary.pictures(job.tokens)[: reply["text"].count(PICTURE)]
                given = self._vocabulary.pictures(turn.prompt.ids)
                reply.update(text=turn.text, image_ids=turn.wanted, input_image_ids=given)

    def _due(self, batch: list[Turn]) -> list[Turn]:
        """An order for each picture to draw in this step."""
        waiting = [turn for turn in batch for _ in turn.undrawn]
        if not self.options.offload:
            return waiting[:1]  # Its job can then end, and the other answers go on.
        # One visit to the device serves the whole batch, so pictures wait for the answers written beside theirs.
        writing = {turn.job for turn in batch}
        return waiting if any(not turn.beside & writing for turn in waiting) else []

    def _draw(self, batch: list[Turn]) -> None:
        if not (due := self._due(batch)):
            return
        try:
            with self._painter.placement.at_work():
                while due:
                    try:
                        due[0].images.append(self._painter.paint(due[0].undrawn[0], due[0].seed))
                    except Exception as error:
                        self._give_up(due[:1], error)
                    due.pop(0)
        except Exception as error:  # The device had no room for the pipeline.
            self._give_up(due, error)

    def _give_up(self, turns: list[Turn], error: Exception) -> None:
        self._backend.check_health()
        log.error("a picture could not be drawn", exc_info=error)
        for turn in turns:
            turn.give_up_picture(error)
