"""Made-up answers, on which a decoder is checked and its number types are compared and timed."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import torch

from framequeue.backends.base import Array, Workload
from framequeue.catalog import Entry
from framequeue.models.generation.language_model import LanguageModel, Prefill, TorchModel
from framequeue.models.generation.params import CaptionParams
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.running import rows_for
from framequeue.models.generation.tokenizer import PromptTokenizer
from framequeue.models.interface import Frames
from framequeue.models.samples import sample_pictures
from framequeue.schema.errors import SetupError

PROBES, PROBE_STEPS = 4, 24
TIMED_STEPS, MOST_TIMED_ROWS = 8, 16
FAR_ON = 1000  # A position that bf16 cannot tell from its neighbours.


class Family(Protocol):
    """What starting needs of a `Captioner`."""

    entry: Entry
    size: tuple[int, int]
    prompt_tokenizer: PromptTokenizer

    @property
    def prompt(self) -> Callable[..., Prompt]: ...

    def see(self, prompts: list[Prompt]) -> None: ...


def sample_prompts(family: Family, count: int) -> list[Prompt]:
    """Their pictures are not yet seen."""
    pictures = sample_pictures(family.size, count)
    return [family.prompt([Frames("image", x[None], None)], None, CaptionParams()) for x in pictures]


def _read(decoder: LanguageModel, prompts: list[Prompt]) -> list[Prefill]:
    return [decoder.read([prompt], len(prompt.ids)) for prompt in prompts]


def _follow(decoder: LanguageModel, reads: list[Prefill], steps: int, script: list[list[int]]) -> torch.Tensor:
    """The logits of so many steps. The first call writes its likeliest tokens into `script`; later ones follow it."""
    batch = rows_for(decoder)
    for read in reads:
        batch.add(read)
    logits = [torch.cat([read.logits for read in reads])]
    for step in range(steps):
        if step == len(script):
            script.append(logits[-1].argmax(-1).tolist())
        logits.append(batch.step(script[step][: len(reads)]))
    return torch.stack(logits, 1)


class Probes:
    def __init__(self, family: Family, context: int) -> None:
        self._family, self._context = family, context
        self._script: list[list[int]] = []

    def _seen(self, count: int) -> list[Prompt]:
        self._family.see(prompts := sample_prompts(self._family, count))
        return prompts

    @cached_property
    def _pair(self) -> list[Prompt]:
        return self._seen(2)

    @cached_property
    def _prompts(self) -> list[Prompt]:
        return self._seen(PROBES)

    @torch.inference_mode()
    def read_one(self, decoder: LanguageModel) -> Prefill:
        return _read(decoder, self._pair[:1])[0]

    @torch.inference_mode()
    def check(self, decoder: LanguageModel) -> None:
        name = self._family.entry.name
        if isinstance(decoder, TorchModel) and self._pair[0].extras:
            _check_against_generate(name, decoder, self._pair[0])
        first, second = _read(decoder, self._pair)
        if not (first.logits.isfinite().any() and (first.logits - second.logits).nan_to_num().abs().max() > 0):
            raise SetupError(f"{name} answers alike for different pictures, so its weights or prompts are wrong")

    def workload(self, decoder: LanguageModel) -> Workload:
        @torch.inference_mode()
        def results(count: int = PROBES) -> Array:
            reads = _read(decoder, self._prompts[:count])
            if count > 1:  # The last answer goes on as after a long prompt.
                room = self._context - len(self._prompts[-1].ids) - PROBE_STEPS
                reads[-1].positions = reads[-1].positions + max(0, min(FAR_ON, room))
            script = self._script if count > 1 else list(self._script)  # Only all the answers together may write it.
            return _follow(decoder, reads, PROBE_STEPS, script).softmax(-1).sqrt().cpu().numpy()

        @torch.inference_mode()
        def mix() -> None:
            (read,) = _read(decoder, self._prompts[:1])
            for rows in (1, min(self._family.entry.batch_size, MOST_TIMED_ROWS) if decoder.shares_steps else 1):
                _follow(decoder, [read] * rows, TIMED_STEPS, [])

        return Workload(results, lambda: results(1), mix)


def _check_against_generate(name: str, decoder: TorchModel, prompt: Prompt) -> None:
    """For an architecture that sees by itself, and may want more at each step than a cache and a position."""
    model = decoder.model
    inputs = {"input_ids": torch.tensor([prompt.ids])} | prompt.extras
    inputs = {key: x.to(decoder.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    theirs = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options)
    ours = _follow(decoder, _read(decoder, [prompt]), 2, theirs.sequences[:, -3:].T.tolist())
    expected = torch.stack(theirs.logits, 1).float()
    if (ours - expected).norm() > torch.finfo(model.dtype).eps ** 0.5 * expected.norm():
        raise SetupError(f"{name}: this version cannot run a {model.config.model_type!r} as transformers does")
