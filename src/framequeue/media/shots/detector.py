"""Cuts, fades and dissolves in a stream of sketches. It holds a few seconds of them, however long the stream is.

Each stage marks the frames that pass through it, and so can rely on the marks of the stages before.
"""

from collections.abc import Iterable, Iterator

from framequeue.media.shots.dissolves import mark_dissolves
from framequeue.media.shots.fades import mark_fades
from framequeue.media.shots.hard_cuts import mark_hard_cuts
from framequeue.media.shots.marks import Cut, unmarked
from framequeue.media.shots.sketch import Sketch

_SHORTEST_SHOT_SECONDS = 0.2
CONTEXT_SECONDS = 1  # So much video on each side of a `Cut` with an `after` is enough to find it again.


def find_cuts(sketches: Iterable[Sketch]) -> Iterator[Cut]:
    """Each cut is given a few seconds of video after it. Frames may be left out where little changes."""
    last = None
    for frame in mark_dissolves(mark_hard_cuts(mark_fades(unmarked(sketches)))):
        if frame.cut and (last is None or frame.cut.time - last >= _SHORTEST_SHOT_SECONDS):
            last = frame.cut.time
            yield frame.cut
