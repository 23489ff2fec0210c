"""Finding the shots of a 1080p video, from the closed file to the cuts, beside PySceneDetect."""

import time
from collections.abc import Iterator

from benchmarks import peers
from benchmarks.table.inputs import RATE, Inputs
from benchmarks.table.rows import Row
from framequeue.media import open_media


def _faults(found: list[int], cuts: list[int]) -> str:
    missed, false = (sum(all(abs(x - y) > 1 for y in b) for x in a) for a, b in ((cuts, found), (found, cuts)))
    return f" ({missed} of {len(cuts)} cuts missed, {false} false)" if missed or false else ""


def cutting(inputs: Inputs) -> Iterator[Row]:
    path, cuts, frames = inputs.edited_video
    began = time.perf_counter()
    with path.open("rb") as file, open_media(file) as video:
        found = [round(cut * RATE) for cut in video.cuts()]
    rate = frames / (time.perf_counter() - began)

    ways = peers.ask("scene_detectors.py", {"video": str(path)}, "scenedetect")
    name, best = min(ways.items(), key=lambda way: way[1]["seconds"])
    theirs = {name + _faults(best["cuts"], cuts): frames / best["seconds"]}
    yield Row("Shots, 1080p" + _faults(found, cuts), "frames/s", {"": rate}, theirs)
