"""Time ten frames of a two-minute 1080p H.264 video against decoding it all.

Run with `python -m benchmarks.frames`.
"""

import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from framequeue.media import Video, open_media

WIDTH, HEIGHT, RATE, SECONDS = 1920, 1080, 30, 120
GROUP_FRAMES = 2 * RATE
FRAMES, SHOWN_AT = 10, (224, 224)


def _encode_group(path: Path) -> None:
    """One closed group of a pan across detail at several scales."""
    chance = np.random.default_rng(0)
    size = (WIDTH + 4 * GROUP_FRAMES, HEIGHT + GROUP_FRAMES)
    layers = [chance.integers(0, 85, (size[1] // n, size[0] // n, 3), np.uint8) for n in (100, 20, 4)]
    scene = sum(np.asarray(Image.fromarray(layer).resize(size)) for layer in layers)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "b": "6M", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
        stream = container.add_stream("libx264", RATE, options=options, width=WIDTH, height=HEIGHT)
        for n in range(GROUP_FRAMES):
            view = np.ascontiguousarray(scene[n : n + HEIGHT, 3 * n : 3 * n + WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        container.mux(stream.encode())


def cached_video() -> Path:
    path = Path(tempfile.gettempdir()) / f"framequeue-benchmark-{HEIGHT}p-{SECONDS}s.mp4"
    if path.exists():
        return path
    with tempfile.TemporaryDirectory() as folder:
        group, whole = Path(folder, "group.mp4"), Path(folder, "whole.mp4")
        _encode_group(group)
        with av.open(str(whole), "w") as output:
            for start in range(0, SECONDS * RATE, GROUP_FRAMES):
                with av.open(str(group)) as source:
                    if not output.streams:
                        stream = output.add_stream_from_template(source.streams.video[0])
                    for packet in filter(lambda packet: packet.size, source.demux()):
                        shift = int(Fraction(start, RATE) / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
        whole.replace(path)
    return path


def _sample(path: Path, *, keyframes: bool) -> None:
    with path.open("rb") as file, open_media(file) as video:
        assert isinstance(video, Video)
        # The midpoints of the whole video all fall on keyframes. These fall evenly through their groups.
        end = SECONDS - GROUP_FRAMES / RATE
        list(video.read(video.pick(FRAMES, 0, end, keyframes=keyframes), SHOWN_AT))


def _decode_all(path: Path) -> None:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = av.codec.context.ThreadType.AUTO
        for _ in container.decode(video=0):
            pass


def _wall_and_cpu(work: Callable[[], None]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def measure(repeats: int = 3) -> dict[str, float]:
    """`<way>_wall_s` and `<way>_cpu_s` of the fastest run, for `exact`, `keyframes` and `full`."""
    path = cached_video()
    ways: dict[str, Callable[[], None]] = {
        "exact": lambda: _sample(path, keyframes=False),
        "keyframes": lambda: _sample(path, keyframes=True),
        "full": lambda: _decode_all(path),
    }
    figures = {}
    for way, work in ways.items():
        figures[f"{way}_wall_s"], figures[f"{way}_cpu_s"] = min(_wall_and_cpu(work) for _ in range(repeats))
    return figures


if __name__ == "__main__":
    for name, seconds in measure().items():
        print(f"{name:18}{seconds:8.3f}")
