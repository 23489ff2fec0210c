"""The frames of a video that FFmpeg reads."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framequeue.media.geometry import Size
from framequeue.media.videos.decoder import FrameDecoder
from framequeue.media.videos.demuxer import Demuxer
from framequeue.media.videos.display import Display

_LEAST_RATE_TO_SKIM = 20  # frames a second


class Stream:
    def __init__(self, demuxer: Demuxer) -> None:
        self._decoder = FrameDecoder(demuxer)
        self._display = Display(self._decoder.first_frame, demuxer.stream)
        self.timeline = self._decoder.timeline
        self.ticks_per_second = demuxer.ticks_per_second
        self.size = self._display.size
        self._may_skim = demuxer.ticks_per_second / demuxer.usual_frame_ticks >= _LEAST_RATE_TO_SKIM

    def images_at(self, ticks: Iterable[int], shown_at: Size | None) -> Iterator[Image.Image]:
        return (self._display.show(frame, shown_at) for frame in self._decoder.frames_at(ticks))

    def miniatures(self, start: int, size: Size, *, skim: bool) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        frames = self._decoder.scan(start, skim=skim and self._may_skim)
        return ((tick, self._display.miniature(frame, size)) for tick, frame in frames)
