"""When each frame of a video appears, in ticks of the stream's clock, and where decoding can start."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of the video whose frames are all known."""

    frames: "array[int]"  # ascending
    keyframes: "array[int]"  # ascending; those shown, with the one that follows the stretch
    opening: int  # the keyframe that it starts from, which an edit list may hide
    stop: int


class Timeline(ABC):
    first: int  # when the first frame appears
    end: int  # when the last one goes

    @abstractmethod
    def span_at(self, tick: int) -> Span: ...

    def frame_at(self, tick: int) -> int:
        frames = self.span_at(tick).frames
        return _last_up_to(frames, tick, default=frames[0])

    def keyframe_for(self, tick: int) -> int:
        """Where to start decoding for a frame."""
        span = self.span_at(tick)
        return _last_up_to(span.keyframes, tick, default=span.opening)

    def nearest_keyframe(self, tick: int, start: int, stop: int) -> int | None:
        keyframes = self.span_at(tick).keyframes
        after = bisect_left(keyframes, tick)
        inside = [key for key in keyframes[max(0, after - 1) : after + 1] if start <= key < stop]
        return min(inside, key=lambda key: abs(key - tick), default=None)


class KnownTimeline(Timeline):
    """A timeline whose frames are all known from the start."""

    def __init__(self, span: Span) -> None:
        self._span, self.first, self.end = span, span.frames[0], span.stop

    def span_at(self, tick: int) -> Span:
        return self._span


def _last_up_to(ticks: Sequence[int], limit: int, default: int) -> int:
    count = bisect_right(ticks, limit)
    return ticks[count - 1] if count else default
