"""A child process that turns files into pixels of the model's size."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import BinaryIO

from PIL import Image

from framequeue.jobs.errors import JobError, PassingError
from framequeue.jobs.media import MediaInfo
from framequeue.media import Video, open_media
from framequeue.processes import cap_decoder_memory
from framequeue.workers.child import Report, answer_calls
from framequeue.workers.lending import readable
from framequeue.workers.pieces import Decoded, Order, Segment, Shown, check_pixels_shown

MAX_SEGMENTS = 20_000
MAX_SEGMENTS_FRAMES = 1_000_000


@contextmanager
def _only_job_errors() -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except OSError as error:  # The media reader has turned those that the content causes into refusals.
        raise PassingError("worker_error", f"the file could not be read: {error}") from error
    except Exception as error:
        raise JobError("decode_failed", f"the file could not be decoded: {error!r}") from error


def _size_shown(info: MediaInfo, order: Order) -> tuple[int, int]:
    if not order.keeps_shape:
        return order.size
    assert info.width and info.height
    cover = max(order.size[0] / info.width, order.size[1] / info.height)
    scale = 1 if order.exact else min(1, cover * (order.zoom if info.kind == "image" else 1))
    return round(info.width * scale), round(info.height * scale)


def _end(video: Video, order: Order) -> float:
    return min(order.end or math.inf, video.info.duration or 0)


def _segments(video: Video, order: Order, report: Report) -> Iterator[Segment]:
    length, end = order.segment_seconds, _end(video, order)
    if length is None:
        return
    # A last part under a millisecond is rounding, not a segment.
    count = max(1, math.ceil((end - order.start - 1e-3) / length))
    if count > MAX_SEGMENTS:
        message = f"segments of {length:g} s make {count} of this video; the limit is {MAX_SEGMENTS}"
        raise JobError("too_large", message)
    if count * order.frames > MAX_SEGMENTS_FRAMES:
        message = f"{count} segments of {order.frames} frames are more than the limit of {MAX_SEGMENTS_FRAMES} frames"
        raise JobError("too_large", message)
    starts = [round(order.start + index * length, 6) for index in range(count)]
    for a, b in zip(starts, [*starts[1:], end], strict=True):
        yield Segment(a, b, video.pick(order.frames, a, b, keyframes=order.keyframes))
        report("choosing frames")  # For a long video this reads the whole file, which is not a hang.


class Decoder:
    """Between `read` and `close` it holds one file open, and gives that file's segments in order."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._open = ExitStack()

    def read(self, files: list[BinaryIO], order: Order) -> Decoded:
        source, memory = files
        self._order = order
        with _only_job_errors(), memory, ExitStack() as opened:
            file = readable(opened.enter_context(source), lambda: self._report("fetching"))
            media = opened.enter_context(open_media(file, animate=order.animate))
            if media.info.kind not in order.accepts:
                message = f"this is a {media.info.kind} file, where only {' or '.join(order.accepts)} will do"
                raise JobError("invalid_input", message.replace("a image", "an image"))
            frames = order.frames if isinstance(media, Video) else 1
            self._size = size = _size_shown(media.info, order)
            check_pixels_shown(memory.seek(0, os.SEEK_END) // 3 + frames * math.prod(size))
            shown_at = None if order.exact else size
            if not isinstance(media, Video):
                self._append(memory, iter([media.read(shown_at)]))
                return Decoded(media.info, Shown("image", 1, size), [])
            times = media.pick(order.frames, order.start, order.end, keyframes=order.keyframes)
            segments = list(_segments(media, order, self._report))
            self._append(memory, media.read([] if 0 in order.done else times, shown_at))
            if segments:
                left = (x for part, x in enumerate(segments, 1) if part not in order.done)
                self._frames = media.read([time for x in left for time in x.frame_times], shown_at)
                self._open = opened.pop_all()
            shown = Shown("video", len(times), size, times, (order.start, _end(media, order)))
            return Decoded(media.info.model_copy(update={"frame_times": times}), shown, segments)

    def next_segment(self, files: list[BinaryIO]) -> None:
        with _only_job_errors(), files[0] as memory:
            self._append(memory, islice(self._frames, self._order.frames))

    def close(self, files: list[BinaryIO]) -> None:
        self._frames = iter(())
        self._open.close()

    def _append(self, memory: BinaryIO, pictures: Iterator[Image.Image]) -> None:
        with open(memory.fileno(), "ab", closefd=False) as out:
            for index, picture in enumerate(pictures):
                out.write(picture.resize(self._size, Image.Resampling[self._order.resample.upper()]).tobytes())
                if index:
                    self._report("decoding")


if __name__ == "__main__":
    cap_decoder_memory()
    answer_calls(Decoder)
