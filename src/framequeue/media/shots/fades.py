"""Blank frames, and the fades through them. Contrast and brightness are in levels of 255."""

from collections.abc import Iterable, Iterator

from framequeue.media.shots.marks import FLASH_SECONDS, NEARBY_SECONDS, Cut, MarkedFrame, Window, windows
from framequeue.media.shots.sketch import difference_beyond_motion

# A frame with less contrast than the first is blank, and so are those after it, until one has the second.
_BLANK, _NO_LONGER_BLANK = 2.5, 6
# A quick fade may have no frame that is quite blank, but one this near black or white, with a dip in contrast.
_NEAR_BLACK_OR_WHITE, _DIP = 40, 0.25
_BLANK_SHOT_SECONDS = 0.8  # A shorter blank belongs to the shot before it.
# A blank flash is one before which the picture had this share of its contrast, and after which it differs this little.
_FULL_STRENGTH, _SAME_AFTER_BLANK = 0.7, 0.4


def _mark_blanks(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    for window in windows(frames, FLASH_SECONDS):
        before, frame, after = window
        contrast = frame.sketch.contrast
        if contrast < (_NO_LONGER_BLANK if before and before[0].is_blank else _BLANK):
            frame.is_blank = True
        elif min(frame.sketch.brightness, 255 - frame.sketch.brightness) < _NEAR_BLACK_OR_WHITE:
            sides = (window.within(side, NEARBY_SECONDS) for side in (before, after))
            frame.is_blank = all(any(contrast < _DIP * x.sketch.contrast for x in side) for side in sides)
        yield frame


def mark_fades(frames: Iterable[MarkedFrame]) -> Iterator[MarkedFrame]:
    """A shot starts after each run of blank frames that is no flash. A long run is a shot itself."""
    run_is_a_shot = False
    for window in windows(_mark_blanks(frames), _BLANK_SHOT_SECONDS):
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


def _ends_blank_flash(window: Window) -> bool:
    """The same scene was there just before, at full strength, which it is not in a fade."""
    recent = window.within(window.before, FLASH_SECONDS, at_least=2)
    shown = [x.sketch for x in recent if not x.is_blank]
    if not shown:
        return False
    coming = [x.sketch for x in (window.frame, *window.within(window.after, NEARBY_SECONDS))]
    last = max(shown[:2], key=lambda x: x.contrast)
    strongest = max(x.sketch.contrast for x in window.within(window.before, 1.3 * FLASH_SECONDS, at_least=2))
    if last.contrast < _FULL_STRENGTH * strongest:
        return False
    return any(difference_beyond_motion(last, x) < _SAME_AFTER_BLANK for x in coming)
