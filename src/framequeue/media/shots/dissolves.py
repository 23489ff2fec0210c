"""Dissolves: the middle of one is the mean of two unrelated pictures, one before it and one after."""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

from framequeue.media.shots.marks import Cut, MarkedFrame, windows
from framequeue.media.shots.sketch import Floats, Sketch, camera_move, correlation, difference_beyond_motion, length

_DISSOLVE_REACHES = (0.07, 0.15, 0.28, 0.45, 0.7, 1.2)  # Seconds from the middle to those two.
_MIXED_CONTRAST, _PLAINLY_MIXED = 0.96, 0.94  # of theirs, at most: two scenes partly cancel out
_LEVELS_HALFWAY, _EDGES_HALFWAY = 0.6, 0.4
_RELATED, _OTHER_SCENE = 0.65, 0.4  # A correlation, and a difference beyond motion.
_LEAST_SECONDS_APART = 0.4


def mark_dissolves(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    """Of the frames that look like the middle of one, the likest."""
    for window in windows(_measure_blends(frames), 2 * _DISSOLVE_REACHES[-1]):
        before, frame, after = window
        if frame.blend and not any(_explains(other, frame) for other in chain(before, after)):
            frame.cut = Cut(frame.sketch.time)
        yield frame


def _explains(other: MarkedFrame, mixed: MarkedFrame) -> bool:
    """Whether both belong to one change of shot, of which the other is the better mark."""
    apart = abs(other.sketch.time - mixed.sketch.time)
    if other.is_blank:  # A scene that moves while it fades looks mixed too.
        return apart < 2.5 * mixed.reach
    is_better = bool(other.cut) or other.blend > mixed.blend
    return is_better and apart < max(mixed.reach + other.reach, _LEAST_SECONDS_APART)


def _measure_blends(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    for window in windows(frames, _DISSOLVE_REACHES[-1]):
        before, frame, after = window
        # A frame's marks are about the step that leads to it.
        earlier = _at_each_reach(frame, (x.earlier for x in takewhile(_goes_on, chain([frame], before))))
        later = _at_each_reach(frame, (x.sketch for x in takewhile(_goes_on, after)))
        for reach, first, last in zip(_DISSOLVE_REACHES, earlier, later, strict=False):
            if first and last and (blend := _blend(first, frame.sketch, last)) > frame.blend:
                frame.blend, frame.reach = blend, reach
        yield frame


def _goes_on(frame: MarkedFrame) -> bool:
    return not (frame.cut or frame.is_flash)


def _at_each_reach(frame: MarkedFrame, side: Iterator[Sketch]) -> Iterator[Sketch | None]:
    """The farthest sketch within each reach, as long as there are any that no shorter reach has."""
    sketch = next(side, None)
    for reach in _DISSOLVE_REACHES:
        if sketch is None:
            return
        farthest = None
        while sketch and abs(sketch.time - frame.sketch.time) <= reach:
            farthest, sketch = sketch, next(side, None)
        yield farthest


def _blend(first: Sketch, middle: Sketch, last: Sketch) -> float:
    """How like an even mix of two scenes the middle one is, up to 1. It is 0 for what is no dissolve."""
    contrast = 2 * middle.contrast / (first.contrast + last.contrast)
    if contrast > _MIXED_CONTRAST:
        return 0
    if correlation(first, last) > _RELATED:  # as when only the light changes
        return 0
    likeness = _halfway(first.levels, middle.levels, last.levels)
    if likeness < _LEVELS_HALFWAY or _halfway(first.edges, middle.edges, last.edges) < _EDGES_HALFWAY:
        return 0
    if contrast > _PLAINLY_MIXED and camera_move(first, last) != (0, 0):  # A slow pan also passes through its mean.
        return 0
    return likeness if difference_beyond_motion(first, last) > _OTHER_SCENE else 0


def _halfway(first: Floats, middle: Floats, last: Floats) -> float:
    """1 for the mean of the other two, 0.5 for a copy of either, and less for what has moved."""
    return 1 - length(middle - (first + last) / 2) / (length(first - last) + 1)
