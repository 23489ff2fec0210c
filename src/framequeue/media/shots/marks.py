"""What the detector's stages note about a frame, and the frames around it that they may look at."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import NamedTuple

from framequeue.media.shots.sketch import (
    Sketch,
    difference,
    difference_beyond_motion,
)

FLASH_SECONDS = 0.3  # at most
NEARBY_SECONDS = 0.22
_MOST_FRAMES_HELD = 200  # by a stage, on each side, whatever the frame rate


class Cut(NamedTuple):
    time: float  # when the new shot's first frame appears
    after: float | None = None  # For a hard cut, the time of the sketch before. Any frames between were not seen.
    is_faint: bool = False  # The flaws of a rough decoding could look like it.


@dataclass(eq=False)
class MarkedFrame:
    sketch: Sketch
    earlier: Sketch  # the one before it
    is_blank: bool = False
    is_flash: bool = False  # or the first frame after one
    cut: Cut | None = None
    blend: float = 0  # how like the middle of a dissolve it is,
    reach: float = 0  # judged by the frames so many seconds away

    @cached_property
    def change(self) -> float:
        return difference(self.earlier, self.sketch)

    @cached_property
    def change_beyond_motion(self) -> float:
        return difference_beyond_motion(self.earlier, self.sketch)


class Window(NamedTuple):
    before: deque[MarkedFrame]  # Both have the nearest first.
    frame: MarkedFrame
    after: deque[MarkedFrame]

    def within(self, side: Iterable[MarkedFrame], seconds: float, at_least: int = 1) -> list[MarkedFrame]:
        now = self.frame.sketch.time
        near = list(takewhile(lambda other: abs(other.sketch.time - now) <= seconds, side))
        return near if len(near) >= at_least else list(islice(side, at_least))


def unmarked(sketches: Iterable[Sketch]) -> Iterator[MarkedFrame]:
    earlier = None
    for sketch in sketches:
        yield MarkedFrame(sketch, earlier or sketch)
        earlier = sketch


def windows(frames: Iterable[MarkedFrame], seconds: float) -> Iterator[Window]:
    """Each frame, with those within so many seconds of it, and two on each side at least."""
    before: deque[MarkedFrame] = deque()
    after: deque[MarkedFrame] = deque()

    def is_enough(side: deque[MarkedFrame], frame: MarkedFrame) -> bool:
        if not 2 < len(side) <= _MOST_FRAMES_HELD:
            return len(side) > 2
        return abs(side[-1].sketch.time - frame.sketch.time) > seconds

    for coming in chain(frames, [None]):
        if coming:
            after.append(coming)
        while after and (not coming or is_enough(after, after[0])):
            yield Window(before, frame := after.popleft(), after)
            while is_enough(before, frame):
                before.pop()
            before.appendleft(frame)
