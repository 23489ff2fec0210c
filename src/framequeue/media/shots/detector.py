"""Cuts, fades and dissolves in a stream of sketches. It holds a few seconds of them, however long the stream is.

Each stage marks the frames that pass through it, and so can rely on the marks of the stages before.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import NamedTuple

from framequeue.media.shots.sketch import (
    Floats,
    Sketch,
    camera_move,
    correlation,
    difference,
    difference_beyond_motion,
    length,
)

# Contrast and brightness are in levels of 255. Changes are as `difference` gives them.

# Fades. A frame with less contrast than the first is blank, and so are those after it, until one has the second.
_BLANK, _NO_LONGER_BLANK = 2.5, 6
# A quick fade may have no frame that is quite blank, but one this near black or white, with a dip in contrast.
_NEAR_BLACK_OR_WHITE, _DIP = 40, 0.25
_BLANK_SHOT_SECONDS = 0.8  # A shorter blank belongs to the shot before it.

# Flashes
_FLASH_SECONDS = 0.3
_RETURNED = 0.5  # of the sudden change, at most, is left afterwards
_SAME_AFTER_BLANK = 0.4
_FULL_STRENGTH = 0.7  # of the contrast just before

# Hard cuts. One changes the picture by the first, plus so many times what the frames nearby do.
_CUT, _CUT_OVER_NEARBY = 0.08, 1.8
_NEARBY_SECONDS = 0.22
_FAINT = 0.25
_OUTDONE = 1.2  # One change is clearly greater than another at so many times as much.
_STILL, _LONGEST_HOLD_SECONDS, _LARGEST_STEP = 0.01, 1.1, 0.2

# Dissolves. A frame that may be the middle of one is compared with those so many seconds before and after it.
_DISSOLVE_REACHES = (0.07, 0.15, 0.28, 0.45, 0.7, 1.2)
_MIXED_CONTRAST, _PLAINLY_MIXED = 0.98, 0.94  # of theirs, at most: two scenes partly cancel out
_LEVELS_HALFWAY, _EDGES_HALFWAY = 0.6, 0.4
_RELATED = 0.65
_LEAST_SECONDS_APART = 0.4

_OTHER_SCENE = 0.35
_SHORTEST_SHOT_SECONDS = 0.2
_MOST_FRAMES_HELD = 200  # by a stage, on each side, whatever the frame rate

CONTEXT_SECONDS = 1  # So much video on each side of a `Cut` with an `after` is enough to find it again.


class Cut(NamedTuple):
    time: float  # when the new shot's first frame appears
    after: float | None = None  # For a hard cut, the time of the sketch before. Any frames between were not seen.
    is_faint: bool = False  # The flaws of a rough decoding could look like it.


@dataclass(eq=False)
class _Frame:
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


class _Window(NamedTuple):
    before: deque[_Frame]  # Both have the nearest first.
    frame: _Frame
    after: deque[_Frame]

    def within(self, side: Iterable[_Frame], seconds: float, at_least: int = 1) -> list[_Frame]:
        now = self.frame.sketch.time
        near = list(takewhile(lambda other: abs(other.sketch.time - now) <= seconds, side))
        return near if len(near) >= at_least else list(islice(side, at_least))


def find_cuts(sketches: Iterable[Sketch]) -> Iterator[Cut]:
    """Each cut is given a few seconds of video after it. Frames may be left out where little changes."""
    last = None
    for frame in _mark_dissolves(_mark_hard_cuts(_mark_fades(_frames(sketches)))):
        if frame.cut and (last is None or frame.cut.time - last >= _SHORTEST_SHOT_SECONDS):
            last = frame.cut.time
            yield frame.cut


def _frames(sketches: Iterable[Sketch]) -> Iterator[_Frame]:
    earlier = None
    for sketch in sketches:
        yield _Frame(sketch, earlier or sketch)
        earlier = sketch


def _windows(frames: Iterable[_Frame], seconds: float) -> Iterator[_Window]:
    """Each frame, with those within so many seconds of it, and two on each side at least."""
    before: deque[_Frame] = deque()
    after: deque[_Frame] = deque()

    def is_enough(side: deque[_Frame], frame: _Frame) -> bool:
        if not 2 < len(side) <= _MOST_FRAMES_HELD:
            return len(side) > 2
        return abs(side[-1].sketch.time - frame.sketch.time) > seconds

    for coming in chain(frames, [None]):
        if coming:
            after.append(coming)
        while after and (not coming or is_enough(after, after[0])):
            yield _Window(before, frame := after.popleft(), after)
            while is_enough(before, frame):
                before.pop()
            before.appendleft(frame)


def _mark_blanks(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    for window in _windows(frames, _FLASH_SECONDS):
        before, frame, after = window
        contrast = frame.sketch.contrast
        if contrast < (_NO_LONGER_BLANK if before and before[0].is_blank else _BLANK):
            frame.is_blank = True
        elif min(frame.sketch.brightness, 255 - frame.sketch.brightness) < _NEAR_BLACK_OR_WHITE:
            sides = (window.within(side, _NEARBY_SECONDS) for side in (before, after))
            frame.is_blank = all(any(contrast < _DIP * x.sketch.contrast for x in side) for side in sides)
        yield frame


def _mark_fades(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    """A shot starts after each run of blank frames that is no flash. A long run is a shot itself."""
    run_is_a_shot = False
    for window in _windows(_mark_blanks(frames), _BLANK_SHOT_SECONDS):
        before, frame, after = window
        was_blank = bool(before) and before[0].is_blank
        cut = Cut(frame.sketch.time, frame.earlier.time)
        if frame.is_blank and not was_blank:
            lasts_until = next((x for x in after if not x.is_blank), after[-1] if after else frame).sketch.time
            run_is_a_shot = lasts_until - frame.sketch.time >= _BLANK_SHOT_SECONDS
            frame.cut = cut if run_is_a_shot and before else None
        elif was_blank and not frame.is_blank:
            is_opening = all(x.is_blank for x in before)
            frame.cut = cut if run_is_a_shot or not (is_opening or _ends_blank_flash(window)) else None
        yield frame


def _ends_blank_flash(window: _Window) -> bool:
    """The same scene was there just before, at full strength, which it is not in a fade."""
    recent = window.within(window.before, _FLASH_SECONDS, at_least=2)
    shown = [x.sketch for x in recent if not x.is_blank]
    if not shown:
        return False
    coming = [x.sketch for x in (window.frame, *window.within(window.after, _NEARBY_SECONDS))]
    last = max(shown[:2], key=lambda x: x.contrast)
    if last.contrast < _FULL_STRENGTH * max(
        x.sketch.contrast for x in window.within(window.before, _FLASH_SECONDS * 1.3, 2)
    ):
        return False
    return any(difference_beyond_motion(last, x) < _SAME_AFTER_BLANK for x in coming)


def _mark_flashes(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    """Blank frames, and a sudden change after which the picture soon comes back."""
    for window in _windows(frames, _FLASH_SECONDS):
        before, frame, after = window
        if frame.is_blank or (before and before[0].is_blank):
            frame.is_flash = True
        elif before and not frame.is_flash and frame.change > _CUT + _CUT_OVER_NEARBY * before[0].change:
            coming = window.within(after, _FLASH_SECONDS, at_least=0)
            for count, other in enumerate(coming, 1):
                if difference_beyond_motion(frame.earlier, other.sketch) < _RETURNED * frame.change_beyond_motion:
                    for flash in (frame, *coming[:count]):
                        flash.is_flash = True
                    break
        yield frame


def _mark_hard_cuts(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    for window in _windows(_mark_flashes(frames), _LONGEST_HOLD_SECONDS):
        frame = window.frame
        if frame.change > _CUT and not frame.is_flash and _stands_out(window):
            frame.cut = Cut(frame.sketch.time, frame.earlier.time, frame.change_beyond_motion < _FAINT)
        yield frame


def _stands_out(window: _Window) -> bool:
    """Motion changes several frames in a row, and a cut only one."""
    frame, plain, usual = window.frame, 0.0, []
    for side in (window.before, window.after):
        moving = [x for x in window.within(side, _LONGEST_HOLD_SECONDS, 0) if x.change > _STILL and not x.is_flash]
        if nearby := [x for x in window.within(moving, _NEARBY_SECONDS, 0) if not x.cut]:
            busiest = max(nearby, key=lambda x: x.change)
            if busiest.change > _OUTDONE * frame.change:
                return False
            plain += busiest.change / 2
            usual.append(busiest.change_beyond_motion)
        elif side:  # With few pictures a second, or each one repeated, the next change may be a step or another cut.
            usual.append(min(moving[0].change_beyond_motion, _LARGEST_STEP) if moving else 0)
    if frame.change < _OUTDONE * plain:  # Motion may be too quick to be undone in one of its frames.
        return False
    return frame.change_beyond_motion > _CUT + _CUT_OVER_NEARBY * sum(usual) / len(usual)


def _mark_dissolves(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    """Of the frames that look like the middle of one, the likest."""
    for window in _windows(_measure_blends(frames), 2 * _DISSOLVE_REACHES[-1]):
        before, frame, after = window
        if frame.blend and not any(_explains(other, frame) for other in chain(before, after)):
            frame.cut = Cut(frame.sketch.time)
        yield frame


def _explains(other: _Frame, mixed: _Frame) -> bool:
    """Whether both belong to one change of shot, of which the other is the better mark."""
    apart = abs(other.sketch.time - mixed.sketch.time)
    if other.is_blank:  # A scene that moves while it fades looks mixed too.
        return apart < 2.5 * mixed.reach
    is_better = bool(other.cut) or other.blend > mixed.blend
    return is_better and apart < max(mixed.reach + other.reach, _LEAST_SECONDS_APART)


def _measure_blends(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    for window in _windows(frames, _DISSOLVE_REACHES[-1]):
        before, frame, after = window
        # A frame's marks are about the step that leads to it.
        earlier = _at_each_reach(frame, (x.earlier for x in takewhile(_goes_on, chain([frame], before))))
        later = _at_each_reach(frame, (x.sketch for x in takewhile(_goes_on, after)))
        for reach, first, last in zip(_DISSOLVE_REACHES, earlier, later, strict=False):
            if first and last and (blend := _blend(first, frame.sketch, last)) > frame.blend:
                frame.blend, frame.reach = blend, reach
        yield frame


def _goes_on(frame: _Frame) -> bool:
    return not (frame.cut or frame.is_flash)


def _at_each_reach(frame: _Frame, side: Iterator[Sketch]) -> Iterator[Sketch | None]:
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
