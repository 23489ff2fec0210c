"""The frames that stand for a video, and for each of its segments."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from framequeue.media.videos.video import Video
from framequeue.schema.errors import JobError
from framequeue.schema.media import FrameChoice, Segment
from framequeue.schema.request import MAX_FRAMES

MAX_SEGMENTS = 20_000
MAX_SEGMENTS_FRAMES = 1_000_000


def whole_window(video: Video, choice: FrameChoice) -> Segment:
    """Beside segments it has `frames` frames, since `fps` over a long video would be too many for one result."""
    start, end = choice.start, video.clipped_end(choice.start, choice.end)
    count = choice.frames if choice.is_segmented else _frame_count(choice, end - start)
    return Segment(start, end, video.pick(count, start, end, sampling=choice.sampling))


def segments(video: Video, choice: FrameChoice, cuts: Sequence[float] = ()) -> Iterator[Segment]:
    """One from each cut to the next, split at `segment_seconds`. There are none unless the choice asks for them."""
    if not choice.is_segmented:
        return
    shots = list(pairwise([choice.start, *cuts, video.clipped_end(choice.start, choice.end)]))
    length = choice.segment_seconds or math.inf
    # A last part under a millisecond is rounding, not a segment.
    parts = [max(1, math.ceil((end - start - 1e-3) / length)) for start, end in shots]
    if sum(parts) > MAX_SEGMENTS:
        kind = "shots" if choice.segments else f"segments of {length:g} s"
        raise JobError("too_large", f"{kind} make {sum(parts)} of this video; the limit is {MAX_SEGMENTS}")
    spans: list[tuple[float, float]] = []
    for (start, end), count in zip(shots, parts, strict=True):
        spans += pairwise([start, *(round(start + index * length, 6) for index in range(1, count)), end])
    counts = [_frame_count(choice, end - start) for start, end in spans]
    if sum(counts) > MAX_SEGMENTS_FRAMES:
        found = f"{len(spans)} segments with {sum(counts)} frames in all"
        raise JobError("too_large", f"{found} are more than the limit of {MAX_SEGMENTS_FRAMES} frames")
    for (start, end), count in zip(spans, counts, strict=True):
        yield Segment(start, end, video.pick(count, start, end, sampling=choice.sampling))


def _frame_count(choice: FrameChoice, seconds: float) -> int:
    if choice.fps is None:
        return choice.frames
    if (count := max(1, round(choice.fps * seconds))) > MAX_FRAMES:
        found = f"{choice.fps:g} frames a second make {count} in {seconds:g} s"
        advice = "lower fps, or split the video with segment_seconds"
        raise JobError("too_large", f"{found}; the limit is {MAX_FRAMES} frames for one result, so {advice}")
    return count
