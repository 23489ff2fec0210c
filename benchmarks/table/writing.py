"""`caption` and `score` with `smolvlm2-500m`, beside plain transformers with the same frames, tiles and tokens."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import ceilings
from benchmarks.captions import plain_caption, through_the_queue
from benchmarks.table.inputs import Inputs, repeated
from benchmarks.table.interfaces import Work, serving, through_each
from benchmarks.table.rows import Row
from framequeue.catalog import load_catalog
from framequeue.models.image_text.model import DESCRIBE
from tests.models.generation.files import shown_whole
from tests.models.generation.reference import ImageText

ENTRY = load_catalog(None)["smolvlm2-500m"]
TOKENS, FRAMES = 32, 4  # Less than the defaults, or the interfaces would take an hour.
WAITING, LOOPED = 10, 2  # A loop's rate does not depend on how many wait, so it does only a few.
CONTINUATION = "A quiet street at night."


def _works(inputs: Inputs) -> Iterator[Work]:
    media = {
        "web photos": inputs.web_photos[:6],
        "camera photos": inputs.camera_photos[:6],
        f"{FRAMES} frames of short videos": inputs.short_videos[:2],
        f"{FRAMES} frames of long videos": inputs.long_videos,
    }
    for task, params in {"caption": {"max_new_tokens": TOKENS}, "score": {"continuations": [CONTINUATION]}}.items():
        for name, files in media.items():
            asked = (
                {"prompt": DESCRIBE["video"], "frames": FRAMES} if "videos" in name else {"prompt": DESCRIBE["image"]}
            )
            length = f", {TOKENS} tokens" if task == "caption" else ""
            yield Work(f"`{task}`, {name}{length}", task, ENTRY.name, files, params | asked)


def _read(plain: ImageText, file: Path, frames: int) -> dict:
    shown = shown_whole(file, frames)
    return plain.inputs(shown, DESCRIBE[shown.kind])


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


def writing(inputs: Inputs) -> Iterator[Row]:
    works, videos = list(_works(inputs)), repeated(inputs.short_videos, WAITING)
    with serving(ENTRY.name) as api:
        rates = [through_each(api, work, rounds=1) for work in works]
        captions = [x.task == "caption" and through_the_queue(api, ENTRY, x.inputs, x.params)[0] for x in works]
        results, seconds = through_the_queue(api, ENTRY, videos, {})

    plain = ImageText(ENTRY.source, revision=ENTRY.revision, dtype=ceilings.FLOATS[ceilings.promising_floats()[0]])
    tile = ceilings.int8_products(plain.model.config.vision_config)
    _scoring(plain, works[0].inputs[:1])

    def row(name: str, ours: dict[str, float], peers: dict[str, float], frames: int) -> Row:
        return Row(name, "inputs/min", *map(_a_minute, (ours, peers, {"the tower's int8 products": tile / frames})))

    for work, ours, written in zip(works, rates, captions, strict=True):
        if written:
            peer = {"transformers, batched": _in_one_batch(plain, work.inputs, FRAMES, _mean_tokens(written))}
        else:
            peer = {"transformers": _scoring(plain, work.inputs)}
        yield row(work.name, ours, peer, work.params.get("frames", 1))

    # Those nearest the average length, so that the two rates are of the same work.
    tokens = _mean_tokens(results)
    typical = sorted(zip(videos, results, strict=True), key=lambda x: abs(_mean_tokens([x[1]]) - tokens))[:LOOPED]
    peers = {
        "transformers, one by one": LOOPED / sum(plain_caption(plain, *pair)[1] for pair in typical),
        "transformers, batched": _in_one_batch(plain, videos, 10, tokens),
    }
    yield row(f"`caption`, {WAITING} short videos at the defaults, {tokens} tokens", {"": WAITING / seconds}, peers, 10)
