"""`embed` and `classify` with `siglip-base`, beside Infinity, LitServe and Daft."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import transformers

from benchmarks import ceilings, peers
from benchmarks.table import servers
from benchmarks.table.inputs import WORDS, Inputs, repeated
from benchmarks.table.interfaces import Work, run_batch, serving, through_each
from benchmarks.table.rows import Row
from framequeue.backends.cpu.machine import cores
from framequeue.catalog import load_catalog
from tests.support.servers import Api

ENTRY = load_catalog(None)["siglip-base"]
FRAMES = 10
ROUNDS = {"image": 3, "text": 2, "video": 1}
COMPARED = 8  # Inputs of a row, whose vectors are compared with each peer's.
SAME_VECTOR = 0.98  # Looser than our agreement with fp32, since peers also resize pictures in their own ways.
READY = "the model on ready tensors"


def _works(inputs: Inputs) -> list[Work]:
    scale = max(1, cores() // 2)
    media = {
        "web photos": repeated(inputs.web_photos, 48 * scale),
        "camera photos": repeated(inputs.camera_photos, 24 * scale),
        "short videos": repeated(inputs.short_videos, 4 * scale),
        "long videos": repeated(inputs.long_videos, 2 * scale),
    }
    texts = {f"texts of {words} words": inputs.texts(128 * scale, words) for words in (6, 64)}
    works = [Work(f"`embed`, {name}", "embed", ENTRY.name, given) for name, given in (media | texts).items()]
    works.insert(2, replace(works[1], name="`embed`, camera photos, one client, 8 a request", clients=1, a_request=8))
    labels = {"labels": WORDS[:30]}
    return works + [Work(f"`classify`, {name}", "classify", ENTRY.name, x, labels) for name, x in media.items()]


def _label(name: str, ours: dict | None, theirs: list) -> str:
    pairs = zip(ours["result"]["embeddings"] if ours else [], theirs, strict=False)
    worst = min((np.dot(x, y) / np.linalg.norm(y) for x, y in pairs), default=1)
    return name if worst > SAME_VECTOR else f"{name} (other vectors: cosine {worst:.2f})"


def _daft(work: Work, ours: dict) -> dict[str, float]:
    videos = {str(path): media["frame_times"] for path, media in zip(work.inputs, ours["media"], strict=False)}
    order = {"source": ENTRY.source, "revision": ENTRY.revision, "videos": videos}
    found = peers.ask("daft_videos.py", order)
    return {_label("Daft", ours, list(found["embeddings"].values())): len(videos) / found["seconds"]}


def matching(inputs: Inputs) -> Iterator[Row]:
    config = transformers.AutoConfig.from_pretrained(ENTRY.source, revision=ENTRY.revision)
    precision, step = ceilings.ready_batch(ENTRY)
    pictures, texts = ceilings.int8_products(config.vision_config), ceilings.int8_products(config.text_config)
    alone, plain = ceilings.BATCH / ceilings.fastest(step, 6), ceilings.plain_transformers(ENTRY)
    floats = {f"transformers, {name}": rate for name, rate in plain.items()}
    yield Row(f"The picture model alone, {precision}", "inputs/s", {"": alone}, floats, {"int8 products": pictures})

    def on_ready_tensors(_: Api, work: Work) -> float | None:
        if work.kind == "text":
            return None
        began, steps = time.perf_counter(), 5
        for _ in range(steps):
            step()
        frames = len(work.inputs) * (FRAMES if work.kind == "video" else 1)
        return (time.perf_counter() - began) / (steps * ceilings.BATCH) * frames

    works, dtype, trials = _works(inputs), max(plain, key=plain.get), {}
    for settings in dict.fromkeys([(cores(), 1, 4), (1, cores(), 8)]):  # Workers, threads and batch size.
        with servers.litserve(ENTRY, dtype, *settings) as server:
            trials[settings] = min(server(None, works[0].first(16)) for _ in range(2))
    with (
        servers.infinity(ENTRY) as infinity,
        servers.litserve(ENTRY, dtype, *min(trials, key=trials.get)) as litserve,
        serving(ENTRY.name) as api,
    ):
        others = {"Infinity": infinity, "LitServe": litserve}
        for server in others.values():
            server(api, works[0].first(4))
        for work in works:
            rounds = ROUNDS[work.kind] if work.task == "embed" and work.a_request == 1 else 1
            rates = through_each(api, work, rounds, others | {READY: on_ready_tensors})
            ours = work.task == "embed" and api.run(*work.inputs[:COMPARED], task="embed", model=work.model)
            theirs = {_label(x, ours, server.vectors): rates.pop(x) for x, server in others.items() if x in rates}
            theirs |= _daft(work, ours) if ours and work.kind == "video" else {}
            limit = {READY: rates.pop(READY)} if READY in rates else {"int8 products": texts}
            yield Row(work.name, "inputs/s", rates, theirs, limit)
        seconds, batch = run_batch(api, works[0].first(16))
        yield Row("A batch's last part and report", "s", {"": seconds - batch["effort"]["measured_until"]})
