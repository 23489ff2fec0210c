"""From loaded weights to an engine: the decoder's number type, and the proof that the model sees."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch

from framequeue.backends.base import Array, Backend
from framequeue.catalog import Entry
from framequeue.models.generation.cache import tensors_of
from framequeue.models.generation.language_model import LanguageModel, Prefill, language_model_for
from framequeue.models.generation.params import CaptionParams
from framequeue.models.generation.prompt import Prompt
from framequeue.models.generation.running import rows_for
from framequeue.models.generation.scheduler import Scheduler
from framequeue.models.generation.slots import Compiled, SlotModel
from framequeue.models.generation.tokenizer import PromptTokenizer
from framequeue.models.interface import Frames
from framequeue.models.loading import is_plain, is_quantized
from framequeue.models.samples import sample_pictures
from framequeue.models.weights import checkpoint_key
from framequeue.schema.errors import SetupError

PROBES, PROBE_STEPS = 4, 24
# For the square roots of next-token probabilities: a mean cosine of 0.9964, or a divergence of about 0.015 nats.
DECODER_LEEWAY = 3
CACHE_SHARE_OF_FREE_MEMORY = 0.25


class Family(Protocol):
    """What starting needs of a `Captioner`."""

    entry: Entry
    size: tuple[int, int]
    prompt_tokenizer: PromptTokenizer

    @property
    def prompt(self) -> Callable[..., Prompt]: ...

    def see(self, prompts: list[Prompt]) -> None: ...


def _sample_prompts(family: Family, count: int) -> list[Prompt]:
    pictures = sample_pictures(family.size, count)
    prompts = [family.prompt([Frames("image", x[None], None)], None, CaptionParams()) for x in pictures]
    family.see(prompts)
    return prompts


def _follow(decoder: LanguageModel, prompts: list[Prompt], steps: int, script: list[list[int]]) -> torch.Tensor:
    """The logits of so many steps. The first call writes its likeliest tokens into `script`; later ones follow it."""
    batch = rows_for(decoder)
    reads = [decoder.read([prompt], len(prompt.ids)) for prompt in prompts]
    for read in reads:
        batch.add(read)
    logits = [torch.cat([read.logits for read in reads])]
    for step in range(steps):
        if step == len(script):
            script.append(logits[-1].argmax(-1).tolist())
        logits.append(batch.step(script[step][: len(prompts)]))
    return torch.stack(logits, 1)


def _check_against_generate(name: str, decoder: LanguageModel, prompt: Prompt) -> None:
    """For an architecture that sees by itself, and may want more at each step than a cache and a position."""
    model = decoder.model
    inputs = {"input_ids": torch.tensor([prompt.ids])} | prompt.extras
    inputs = {key: x.to(decoder.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    theirs = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options)
    ours = _follow(decoder, [prompt], 2, theirs.sequences[:, -3:].T.tolist())
    expected = torch.stack(theirs.logits, 1).float()
    if (ours - expected).norm() > torch.finfo(model.dtype).eps ** 0.5 * expected.norm():
        raise SetupError(f"{name}: this version cannot run a {model.config.model_type!r} as transformers does")


def _cache_tokens(decoder: LanguageModel, read: Prefill, length: int, backend: Backend) -> int:
    if not decoder.shares_steps:
        return 2**31
    size = sum(tensor.nbytes for part in decoder.parts(read.cache) for tensor in tensors_of(part))
    return int(CACHE_SHARE_OF_FREE_MEMORY * backend.free_memory() / (size / length))


@torch.inference_mode()
def start_scheduler(family: Family, model: Any, folder: Path, backend: Backend) -> Scheduler:
    entry = family.entry
    compiled = isinstance(model, Compiled)
    decoder = SlotModel(model) if compiled else language_model_for(model, backend.device)
    pair = _sample_prompts(family, 2)
    if pair[0].extras:
        backend.report("comparing with transformers")
        _check_against_generate(entry.name, decoder, pair[0])

    if is_plain(entry) and not compiled:
        probes = cache(lambda: _sample_prompts(family, PROBES))
        script: list[list[int]] = []

        def probe(count: int = PROBES) -> Array:
            return _follow(decoder, probes()[:count], PROBE_STEPS, script).softmax(-1).sqrt().cpu().numpy()

        key = checkpoint_key(folder, backend.cache)
        backend.adapt("decoder", model, probe, key=key, leeway=DECODER_LEEWAY, first_alone=lambda: probe(1))
    elif not compiled:
        backend.precisions["decoder"] = f"bitsandbytes-{entry.precision}" if is_quantized(entry) else "offloaded"

    backend.report("checking that pictures reach the decoder")
    first, second = (decoder.read([prompt], len(prompt.ids)) for prompt in pair)
    if not (first.logits.isfinite().any() and (first.logits - second.logits).nan_to_num().abs().max() > 0):
        raise SetupError(f"{entry.name} answers alike for different pictures, so its weights or prompts are wrong")

    cache_tokens = _cache_tokens(decoder, first, len(pair[0].ids), backend)
    replay = backend.replay if backend.replays and is_plain(entry) else None
    return Scheduler(decoder, family.prompt_tokenizer, family.see, backend, replay, cache_tokens)
