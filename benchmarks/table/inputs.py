"""Inputs that are made afresh from a seed, so that nothing can have been tuned to them."""

import mimetypes
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain, cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from framequeue.models.samples import SAMPLE_TEXTS

RATE = 30
WORDS = sorted({word for text in SAMPLE_TEXTS for word in text.lower().split() if word.isascii() and word.isalpha()})


def repeated(things: list, count: int) -> list:
    return list(islice(cycle(things), count))


def pan(scene: Image.Image, size: tuple[int, int], frames: int, grain: np.ndarray) -> Iterator[np.ndarray]:
    width, height = size
    canvas = np.asarray(ImageOps.fit(scene, (width + 2 * frames, height + frames // 2)))
    canvas = (canvas + np.resize(grain, canvas.shape)).clip(0, 255).astype(np.uint8)
    return (np.ascontiguousarray(canvas[n // 2 : n // 2 + height, 2 * n : 2 * n + width]) for n in range(frames))


def encode(path: Path, size: tuple[int, int], views: Iterable[np.ndarray]) -> None:
    """H.264 with x264's own spacing of keyframes, which is 250 frames."""
    width, height = size
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "b": str(3 * width * height)}
        stream = container.add_stream("libx264", RATE, options=options, width=width, height=height)
        for view in views:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        container.mux(stream.encode())


def encode_pan(path: Path, scene: Image.Image, size: tuple[int, int], frames: int, grain: np.ndarray) -> None:
    encode(path, size, pan(scene, size, frames, grain))


def loop(clip: Path, path: Path, frames: int, times: int) -> None:
    with av.open(str(path), "w") as output:
        for turn in range(times):
            with av.open(str(clip)) as source:
                if not output.streams:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = int(Fraction(turn * frames, RATE) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)


class Inputs:
    """Cut from the photos in `media`, whose videos serve as they are. Without it, the scenes are made up."""

    def __init__(self, folder: Path, seed: int, media: Path | None) -> None:
        self._folder, self._seed = folder, seed
        files = [(mimetypes.guess_type(x)[0] or "", x) for x in sorted(media.resolve().rglob("*"))] if media else []
        self._photos, self._videos = ([x for kind, x in files if kind.startswith(y)] for y in ("image/", "video/"))

    def _chance(self, name: str) -> np.random.Generator:
        """One for each set, so that it is the same whichever others are made."""
        return np.random.default_rng([self._seed, *name.encode()])

    def _scene(self, chance: np.random.Generator) -> Image.Image:
        if not self._photos:
            layers = [chance.integers(0, 85, (1200 // n, 1600 // n, 3), np.uint8) for n in (200, 40, 8)]
            return Image.fromarray(sum(np.asarray(Image.fromarray(layer).resize((1600, 1200))) for layer in layers))
        with Image.open(self._photos[chance.integers(len(self._photos))]) as photo:
            left, top, right, bottom = chance.uniform(0, 0.1, 4) * (photo.size * 2)
            return photo.convert("RGB").crop((left, top, photo.width - right, photo.height - bottom))

    def _grain(self, chance: np.random.Generator) -> np.ndarray:
        """A sensor's noise, without which an enlarged scene would be too quick to decode."""
        return chance.integers(-5, 6, 1_000_003, np.int16)

    def _pictures(self, name: str, count: int, widths: tuple[int, int]) -> list[Path]:
        chance, paths = self._chance(name), [self._folder / f"{name}-{number}.jpg" for number in range(count)]
        for path in paths:
            width = int(chance.integers(*widths))
            pixels = np.asarray(ImageOps.fit(self._scene(chance), (width, int(width * chance.uniform(0.66, 0.75)))))
            pixels = (pixels + np.resize(self._grain(chance), pixels.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(path, quality=int(chance.integers(80, 93)))
        return paths

    @cached_property
    def web_photos(self) -> list[Path]:
        return self._pictures("web", 16, (480, 1600))

    @cached_property
    def camera_photos(self) -> list[Path]:
        """Of 11 to 24 MP."""
        return self._pictures("camera", 8, (4000, 5600))

    @cached_property
    def short_videos(self) -> list[Path]:
        chance, paths = self._chance("short"), [self._folder / f"short-{number}.mp4" for number in range(4)]
        if self._videos:
            return [self._videos[index] for index in chance.permutation(len(self._videos))[:10]]
        for path, size in zip(paths, cycle([(1280, 720), (640, 360)])):
            encode_pan(path, self._scene(chance), size, int(chance.integers(5 * RATE, 15 * RATE)), self._grain(chance))
        return paths

    @cached_property
    def long_videos(self) -> list[Path]:
        """About two minutes of 1080p: one with a camera's keyframe every 2 s, and one with x264's."""
        chance, paths = self._chance("long"), []
        for frames in (2 * RATE, 250):
            encode_pan(
                clip := self._folder / "clip.mp4", self._scene(chance), (1920, 1080), frames, self._grain(chance)
            )
            # Not a multiple of ten groups, or every sampled frame would be at the same place in its own.
            times = 120 * RATE // frames // 10 * 10 + int(chance.choice([1, 3, 7]))
            loop(clip, path := self._folder / f"long-{frames}.mp4", frames, times)
            paths.append(path)
        return paths

    @cached_property
    def edited_video(self) -> tuple[Path, list[int], int]:
        """About a minute of 1080p in shots of one to seven seconds, the frames that are its cuts, and its length."""
        chance, path, size = self._chance("edited"), self._folder / "edited.mp4", (1920, 1080)
        lengths = chance.integers(RATE, 7 * RATE, 15).tolist()
        encode(path, size, chain.from_iterable(pan(self._scene(chance), size, x, self._grain(chance)) for x in lengths))
        *cuts, frames = accumulate(lengths)
        return path, cuts, frames

    def texts(self, count: int, words: int) -> list[str]:
        chance = self._chance(f"texts of {words}")
        return [" ".join(chance.choice(WORDS, words)) for _ in range(count)]
