"""A video, sampled by time. Times are seconds from the first frame shown."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Protocol

from PIL import Image

from framequeue.media.geometry import Size
from framequeue.media.refusals import refusing_bad_content
from framequeue.media.videos.timeline import Timeline
from framequeue.schema.errors import JobError
from framequeue.schema.media import MediaInfo

_ROUNDING = 1e-4  # of a tick: float error must not move a time across the start of a frame


class FrameSource(Protocol):
    size: Size  # upright, as it is displayed
    ticks_per_second: float

    @property
    def timeline(self) -> Timeline: ...

    def images_at(self, ticks: Iterable[int], shown_at: Size | None) -> Iterator[Image.Image]:
        """The upright sRGB frame that appears at each of some distinct, ascending ticks."""


class Video:
    def __init__(self, source: FrameSource) -> None:
        self._source, self._timeline, self._ticks_per_second = source, source.timeline, source.ticks_per_second
        self._duration = self._seconds(self._timeline.end)
        width, height = source.size
        self.info = MediaInfo(kind="video", width=width, height=height, duration=self._duration)

    def pick(self, count: int, start: float = 0.0, end: float | None = None, *, keyframes: bool = False) -> list[float]:
        """When the frames appear that are on screen at the midpoints of `count` equal parts of [start, end).

        With `keyframes`, each is the nearest keyframe in that window, if the window has one.
        """
        stop = self._duration if end is None else min(end, self._duration)
        if not 0 <= start < stop:
            asked = f"from {start:g} s" + ("" if end is None else f" to {end:g} s")
            raise JobError("invalid_range", f"There is no video {asked}: it lasts {self._duration:g} s.")
        window = [self._timeline.first + math.ceil(t * self._ticks_per_second - _ROUNDING) for t in (start, stop)]
        ticks = []
        with refusing_bad_content():
            for part in range(count):
                middle = self._tick(start + (stop - start) * (part + 0.5) / count)
                keyframe = self._timeline.nearest_keyframe(middle, *window) if keyframes else None
                ticks.append(self._timeline.frame_at(middle) if keyframe is None else keyframe)
        return [self._seconds(tick) for tick in ticks]

    def read(self, times: Sequence[float], shown_at: Size | None = None) -> Iterator[Image.Image]:
        """The upright sRGB frame on screen at each ascending time. A repeated time repeats the same object.

        Frames have the display size, or are reduced as far as a later resize to `shown_at` allows.
        """
        with refusing_bad_content():
            ticks = (self._timeline.frame_at(self._tick(time)) for time in times)
            runs = [(tick, len(list(run))) for tick, run in groupby(ticks)]
            frames = self._source.images_at((tick for tick, _ in runs), shown_at)
            for (_, repeats), frame in zip(runs, frames, strict=True):
                yield from repeat(frame, repeats)

    def _tick(self, seconds: float) -> int:
        tick = self._timeline.first + math.floor(seconds * self._ticks_per_second + _ROUNDING)
        return min(tick, self._timeline.end - 1)

    def _seconds(self, tick: int) -> float:
        return (tick - self._timeline.first) / self._ticks_per_second
