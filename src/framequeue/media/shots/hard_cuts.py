"""Hard cuts, and the flashes that are none. Changes are as `difference` gives them."""

from collections.abc import Iterable, Iterator

from framequeue.media.shots.marks import FLASH_SECONDS, NEARBY_SECONDS, Cut, MarkedFrame, Window, windows
from framequeue.media.shots.sketch import difference_beyond_motion

# A cut changes the picture by the first, plus so many times what the frames nearby do.
_CUT, _CUT_OVER_NEARBY = 0.08, 1.8
_FAINT = 0.25
_OUTDONE = 1.2  # One change is clearly greater than another at so many times as much.
_RETURNED = 0.5  # of a flash's change, at most, is left afterwards
# Slow footage holds each picture, with less change than the first, and then moves by a step.
_STILL, _LONGEST_HOLD_SECONDS, _LARGEST_STEP = 0.01, 1.1, 0.2


def _mark_flashes(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    """Blank frames, and a sudden change after which the picture soon comes back."""
    for window in windows(frames, FLASH_SECONDS):
        before, frame, after = window
        if frame.is_blank or (before and before[0].is_blank):
            frame.is_flash = True
        elif before and not frame.is_flash and frame.change > _CUT + _CUT_OVER_NEARBY * before[0].change:
            coming = window.within(after, FLASH_SECONDS, at_least=0)
            for count, other in enumerate(coming, 1):
                if difference_beyond_motion(frame.earlier, other.sketch) < _RETURNED * frame.change_beyond_motion:
                    for flash in (frame, *coming[:count]):
                        flash.is_flash = True
                    break
        yield frame


def mark_hard_cuts(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    for window in windows(_mark_flashes(frames), _LONGEST_HOLD_SECONDS):
        frame = window.frame
        if frame.change > _CUT and not frame.is_flash and _stands_out(window):
            frame.cut = Cut(frame.sketch.time, frame.earlier.time, frame.change_beyond_motion < _FAINT)
        yield frame


def _stands_out(window: Window) -> bool:
    """Motion changes several frames in a row, and a cut only one."""
    frame, usual_with_motion, usual = window.frame, 0.0, []
    for side in (window.before, window.after):
        moving = [x for x in window.within(side, _LONGEST_HOLD_SECONDS, 0) if x.change > _STILL and not x.is_flash]
        if nearby := [x for x in window.within(moving, NEARBY_SECONDS, 0) if not x.cut]:
            busiest = max(nearby, key=lambda x: x.change)
            if busiest.change > _OUTDONE * frame.change:
                return False
            usual_with_motion += busiest.change / 2
            usual.append(busiest.change_beyond_motion)
        elif side:  # With few pictures a second, or each one repeated, the next change may be a step or another cut.
            usual.append(min(moving[0].change_beyond_motion, _LARGEST_STEP) if moving else 0)
    if frame.change < _OUTDONE * usual_with_motion:  # Motion may be too quick to be undone in one of its frames.
        return False
    return frame.change_beyond_motion > _CUT + _CUT_OVER_NEARBY * sum(usual) / len(usual)
