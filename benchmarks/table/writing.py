"""`caption` and `score` with `smolvlm2-500m`, beside transformers and llama.cpp on the same frames and tokens."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import ceilings, peers
from benchmarks.captions import plain_caption, through_the_queue
from benchmarks.table.inputs import Inputs, repeated
from benchmarks.table.interfaces import Work, serving, through_each
from benchmarks.table.rows import Row
from framequeue.backends.cpu.machine import cores
from framequeue.catalog import load_catalog
from framequeue.local.programs import conda_program
from framequeue.models.image_text.model import default_prompt
from tests.models.generation.files import shown_whole
from tests.models.generation.reference import ImageText
from tests.support.servers import CACHE, Api

ENTRY = load_catalog(None)["smolvlm2-500m"]
FRAMES = 4  # Less than the default, or the interfaces would take an hour.
PHOTOS, WAITING_VIDEOS, LONE = 16, 10, 4
CONTINUATION = "A quiet street at night."
LLAMA_CPP = "9222"
LONG_ANSWER = 64  # Tokens.


def _works(inputs: Inputs) -> Iterator[Work]:
    for task, params in {"caption": {"max_new_tokens": 256}, "score": {"continuations": [CONTINUATION]}}.items():
        photos = PHOTOS if task == "caption" else PHOTOS // 2  # Scores share no steps, so a few show their rate.
        media = {
            f"{photos} web photos": repeated(inputs.web_photos, photos),
            f"{photos} camera photos": repeated(inputs.camera_photos, photos),
            f"{FRAMES} frames of short videos": inputs.short_videos[:2],
            f"{FRAMES} frames of long videos": inputs.long_videos,
        }
        for name, files in media.items():
            kind = "video" if "videos" in name else "image"
            asked = {"prompt": default_prompt(kind)} | ({"frames": FRAMES} if kind == "video" else {})
            yield Work(f"`{task}`, {name}", task, ENTRY.name, files, params | asked)


def _read(plain: ImageText, file: Path, frames: int) -> dict:
    shown = shown_whole(file, frames)
    return plain.inputs(shown, default_prompt(shown.kind))


@torch.inference_mode()
def _in_one_batch(plain: ImageText, files: list[Path], frames: int, tokens: int) -> float:
    """Inputs a second. It writes as many tokens as our captions have on average."""
    began = time.perf_counter()
    rows = [_read(plain, file, frames) for file in files]
    texts = [{"input_ids": row["input_ids"][0]} for row in rows]
    batch = dict(plain.tokenizer.pad(texts, padding_side="left", return_tensors="pt"))
    batch |= {name: torch.cat([row[name] for row in rows]) for name in ("pixel_values", "pixel_attention_mask")}
    plain.model.generate(**batch, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, use_cache=True)
    return len(files) / (time.perf_counter() - began)


@torch.inference_mode()
def _scoring(plain: ImageText, files: list[Path]) -> float:
    """Inputs a second. A prompt fills the cores by itself, so a batch would gain nothing."""
    began = time.perf_counter()
    for file in files:
        inputs, ids = _read(plain, file, FRAMES), plain.tokenizer(f" {CONTINUATION}", return_tensors="pt").input_ids
        inputs["input_ids"] = torch.cat([inputs["input_ids"], ids[:, :-1]], 1)
        del inputs["attention_mask"]
        plain.model(**inputs, logits_to_keep=ids.shape[1]).logits.log_softmax(-1).gather(2, ids[..., None])
    return len(files) / (time.perf_counter() - began)


def _mean_tokens(results: list[dict]) -> int:
    return round(sum(result["usage"]["completion_tokens"] for result in results) / len(results))


def _a_minute(rates: dict[str, float]) -> dict[str, float]:
    return {name: 60 * rate for name, rate in rates.items()}


def _token_seconds(api: Api, photo: Path) -> float:
    """From two answers to one picture, which differ only in their length."""

    def seconds(tokens: int) -> float:
        params = {"prompt": "Describe this image in great detail.", "max_new_tokens": tokens}
        (result,), seconds = through_the_queue(api, ENTRY, [photo], params)
        assert result["usage"]["completion_tokens"] == tokens
        return seconds

    short, long = (min(seconds(tokens) for _ in range(3)) for tokens in (1, 1 + LONG_ANSWER))
    return (long - short) / LONG_ANSWER


def _llama_cpp(prompt_tokens: int) -> float:
    """Tokens a second."""
    program = conda_program("llama.cpp", LLAMA_CPP, "llama-bench", CACHE)
    order = {"source": ENTRY.source, "revision": ENTRY.revision, "program": str(program), "threads": cores()}
    return peers.ask("llama_cpp.py", order | {"prompt": prompt_tokens, "tokens": LONG_ANSWER})["tokens a second"]


def writing(inputs: Inputs) -> Iterator[Row]:
    """Each peer's turn comes straight after ours, since a shared machine's speed drifts."""
    works, videos = list(_works(inputs)), repeated(inputs.short_videos, WAITING_VIDEOS)
    plain = ImageText(ENTRY.source, revision=ENTRY.revision, dtype=ceilings.FLOATS[ceilings.promising_floats()[0]])
    plain.picture_options |= {"do_resize": False}  # Or it would enlarge a picture before it shrinks it to one tile.
    tile = ceilings.int8_products(plain.model.config.vision_config)
    _scoring(plain, works[0].inputs[:1])

    def row(name: str, ours: dict[str, float], theirs: dict[str, float], frames: int) -> Row:
        return Row(name, "inputs/min", *map(_a_minute, (ours, theirs, {"the tower's int8 products": tile / frames})))

    with serving(ENTRY.name) as api:
        for work in works:
            ours, frames = through_each(api, work, rounds=1), work.params.get("frames", 1)
            if work.task == "score":
                yield row(work.name, ours, {"transformers": _scoring(plain, work.inputs)}, frames)
                continue
            tokens = _mean_tokens(through_the_queue(api, ENTRY, work.inputs, work.params)[0])
            batched = {"transformers, batched": _in_one_batch(plain, work.inputs, FRAMES, tokens)}
            yield row(f"{work.name}, {tokens} tokens", ours, batched, frames)

        results, seconds = through_the_queue(api, ENTRY, videos, {})
        batched = {"transformers, batched": _in_one_batch(plain, videos, 10, tokens := _mean_tokens(results))}
        name = f"`caption`, {WAITING_VIDEOS} short videos at the defaults, {tokens} tokens"
        yield row(name, {"": WAITING_VIDEOS / seconds}, batched, 10)

        results, our_seconds, their_seconds = [], 0, 0
        for photo in inputs.web_photos[:LONE]:
            (result,), seconds = through_the_queue(api, ENTRY, [photo], {})
            results.append(result)
            our_seconds, their_seconds = our_seconds + seconds, their_seconds + plain_caption(plain, photo, result)[1]
        name = f"`caption`, a lone photo, {_mean_tokens(results)} tokens"
        yield row(name, {"": LONE / our_seconds}, {"transformers": LONE / their_seconds}, 1)

        theirs = {"llama.cpp, Q8_0": _llama_cpp(results[0]["usage"]["prompt_tokens"])}
        yield Row("A lone caption's tokens", "a second", {"": 1 / _token_seconds(api, inputs.web_photos[0])}, theirs)
