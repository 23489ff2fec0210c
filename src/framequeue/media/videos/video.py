"""A video, sampled by time. Times are seconds from the first frame shown."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framequeue.media.geometry import Size
from framequeue.media.refusals import refusing_bad_content
from framequeue.media.shots.detector import CONTEXT_SECONDS, find_cuts
from framequeue.media.shots.marks import Cut
from framequeue.media.shots.sketch import SKETCH_SIZE, Sketch
from framequeue.media.videos.timeline import Timeline
from framequeue.schema.errors import JobError
from framequeue.schema.media import MediaInfo, Sampling

_ROUNDING = 1e-4  # of a tick: float error must not move a time across the start of a frame
_SLACK_SECONDS = 0.1  # by which a second look may move the end of a fade


class FrameSource(Protocol):
    size: Size  # upright, as it is displayed
    ticks_per_second: float

    @property
    def timeline(self) -> Timeline: ...

    def images_at(self, ticks: Iterable[int], shown_at: Size | None) -> Iterator[Image.Image]:
        """The upright sRGB frame that appears at each of some distinct, ascending ticks."""

    def miniatures(self, start: int, size: Size, *, skim: bool) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Each frame's tick and RGB, from `start` or earlier. To `skim` is to save time at some cost in detail."""


class Video:
    def __init__(self, source: FrameSource) -> None:
        self._source, self._timeline, self._ticks_per_second = source, source.timeline, source.ticks_per_second
        self._duration = self._seconds(self._timeline.end)
        width, height = source.size
        self.info = MediaInfo(kind="video", width=width, height=height, duration=self._duration)

    def clipped_end(self, start: float, end: float | None) -> float:
        """Where a window ends in this video. One that holds none of it is refused."""
        stop = self._duration if end is None else min(end, self._duration)
        if not 0 <= start < stop:
            asked = f"from {start:g} s" + ("" if end is None else f" to {end:g} s")
            raise JobError("invalid_range", f"There is no video {asked}: it lasts {self._duration:g} s.")
        return stop

    def pick(
        self, count: int, start: float = 0.0, end: float | None = None, *, sampling: Sampling = "exact"
    ) -> list[float]:
        """When the frames appear that stand for `count` equal parts of [start, end).

        `exact` takes the frame on screen at each part's midpoint. Where there is one, `auto` takes the nearest keyframe
        in the middle half of the part instead, and `keyframes` the nearest in the whole window.
        """
        stop = self.clipped_end(start, end)
        middles = [start + (stop - start) * (part + 0.5) / count for part in range(count)]
        with refusing_bad_content():
            if sampling == "auto":
                ticks = [self._cheapest_near(middle, (stop - start) / count, stop) for middle in middles]
            elif sampling == "keyframes":
                ticks = [self._keyframe_or_exact(middle, start, stop) for middle in middles]
            else:
                ticks = [self._timeline.frame_at(self._tick(middle)) for middle in middles]
        return [self._seconds(tick) for tick in ticks]

    def _cheapest_near(self, middle: float, part: float, stop: float) -> int:
        exact = self._timeline.frame_at(self._tick(middle))
        if self._timeline.keyframe_for(exact) == exact:
            return exact
        chosen = self._keyframe_or_exact(middle, middle - part / 4, middle + part / 4)
        # A frame that stays long on screen may be the next part's too.
        stays = middle + part < stop and chosen == self._timeline.frame_at(self._tick(middle + part))
        return exact if stays else chosen

    def _keyframe_or_exact(self, middle: float, start: float, stop: float) -> int:
        window = [self._timeline.first + math.ceil(t * self._ticks_per_second - _ROUNDING) for t in (start, stop)]
        keyframe = self._timeline.nearest_keyframe(tick := self._tick(middle), *window)
        return self._timeline.frame_at(tick) if keyframe is None else keyframe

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

    def cuts(
        self, start: float = 0.0, end: float | None = None, progress: Callable[[], None] = lambda: None
    ) -> list[float]:
        """When each shot of the window but the first begins. This decodes all of it, calling `progress` often."""
        stop = self.clipped_end(start, end)
        with refusing_bad_content():
            skimmed = list(find_cuts(self._sketches(start, stop, progress, skim=True)))
            found = {time for cut in skimmed for time in self._looked_at_closely(cut, start, stop, progress)}
        return sorted(time for time in found if start < time < stop)

    def _looked_at_closely(self, cut: Cut, start: float, stop: float, progress: Callable[[], None]) -> list[float]:
        """A full decoding of the frames around a cut may move it, or show that it was only quick motion or a flaw."""
        progress()
        if cut.after is None:
            return [cut.time]
        if not cut.is_faint and self._timeline.frame_at(self._tick(cut.time) - 1) <= self._tick(cut.after):
            return [cut.time]
        around = max(start, cut.after - CONTEXT_SECONDS), min(stop, cut.time + CONTEXT_SECONDS)
        again = find_cuts(self._sketches(*around, progress, skim=False))
        return [x.time for x in again if cut.after - _SLACK_SECONDS < x.time < cut.time + _SLACK_SECONDS][:1]

    def _sketches(self, start: float, stop: float, progress: Callable[[], None], *, skim: bool) -> Iterator[Sketch]:
        latest = self._timeline.frame_at(self._tick(start)) - 1
        for tick, pixels in self._source.miniatures(latest + 1, SKETCH_SIZE, skim=skim):
            progress()
            if self._seconds(tick) >= stop:
                return
            if tick > latest:
                yield Sketch(self._seconds(latest := tick), pixels)

    def _tick(self, seconds: float) -> int:
        tick = self._timeline.first + math.floor(seconds * self._ticks_per_second + _ROUNDING)
        return min(tick, self._timeline.end - 1)

    def _seconds(self, tick: int) -> float:
        return (tick - self._timeline.first) / self._ticks_per_second
