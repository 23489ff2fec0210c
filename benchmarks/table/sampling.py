"""The ten frames that a job takes, at full size, from the closed file to RGB, beside torchcodec and decord."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.ceilings import fastest
from benchmarks.table.inputs import Inputs
from benchmarks.table.rows import Row
from framequeue.media import open_media
from framequeue.models import Params

FRAMES = 10
SKETCH_STEP, SAME_FRAME = 37, 2  # Readers round colours differently, by up to so many levels on average.
INSIDE_A_FRAME = 0.001


def sample(path: Path) -> tuple[list[float], list]:
    with path.open("rb") as file, open_media(file) as video:
        return (times := video.pick(FRAMES, sampling=Params().sampling)), list(video.read(times))


def compare(work: str, videos: list[Path], tries: int) -> Row:
    times, sketches = {}, []
    for path in videos:
        starts, frames = sample(path)
        times[str(path)] = [start + INSIDE_A_FRAME for start in starts]
        sketches += [np.asarray(frame, int)[::SKETCH_STEP, ::SKETCH_STEP, 1] for frame in frames]
    seconds = sum(fastest(partial(sample, path), tries) for path in videos)

    order = {"videos": times, "tries": tries, "step": SKETCH_STEP}
    rates = {}
    for way, found in peers.ask("samplers.py", order, **peers.with_ffmpeg()).items():
        pairs = zip(sketches, map(np.array, found["sketches"]), strict=True)
        wrong = sum(x.shape != y.shape or np.abs(x - y).mean() > SAME_FRAME for x, y in pairs)
        rates[way + f", {wrong} frames differ" * bool(wrong)] = len(videos) / found["seconds"]
    best = [max((x for x in rates if x.startswith(name)), key=rates.get) for name in ("torchcodec", "decord")]
    return Row(work, "videos/s", {"": len(videos) / seconds}, {way: rates[way] for way in best})


def sampling(inputs: Inputs) -> Iterator[Row]:
    yield compare("Ten frames, short videos", inputs.short_videos, tries=3)
    yield compare("Ten frames, long videos", inputs.long_videos, tries=1)
