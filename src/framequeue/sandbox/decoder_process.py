"""The child process that turns files into pixels for a model, or into thumbnails."""

import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from itertools import islice
from typing import BinaryIO

from PIL import Image

from framequeue.media import Video, open_media
from framequeue.media.videos.segments import segments, whole_window
from framequeue.sandbox.child import Report, answer_calls
from framequeue.sandbox.messages import SCANNING, Decoded, DecodeOptions, FrameBlock, check_pixels_shown
from framequeue.sandbox.remote_file import readable
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.media import MediaInfo, Sampling

MAX_MEMORY_BYTES = 8 * 2**30  # For the bombs that no header gives away.
THUMBNAIL_NICENESS = 10  # Jobs come first.
REPORT_SECONDS = 0.1


@contextmanager
def _only_job_errors() -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except OSError as error:  # The media reader has turned those that the content causes into refusals.
        raise TransientError("worker_error", f"the file could not be read: {error}") from error
    except Exception as error:
        raise JobError("decode_failed", f"the file could not be decoded: {error!r}") from error


def _size_shown(info: MediaInfo, options: DecodeOptions) -> tuple[int, int]:
    if not options.keeps_shape:
        return options.size
    assert info.width and info.height
    cover = max(options.size[0] / info.width, options.size[1] / info.height)
    scale = 1 if options.exact else min(1, cover * (options.zoom if info.kind == "image" else 1))
    return round(info.width * scale), round(info.height * scale)


def _now_and_then(report: Report, step: str) -> Callable[[], None]:
    """For work that takes long and is no hang, in pieces too small to report each."""
    last = time.monotonic()

    def progress() -> None:
        nonlocal last
        if time.monotonic() - last > REPORT_SECONDS:
            last = time.monotonic()
            report(step)

    return progress


class FileDecoder:
    """Between `read` and `close` it holds one file open, and gives that file's segments in order."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._open = ExitStack()

    def read(self, files: list[BinaryIO], options: DecodeOptions) -> Decoded:
        source, memory = files
        self._decode_options = options
        with _only_job_errors(), memory, ExitStack() as opened:
            file = readable(opened.enter_context(source), lambda: self._report("fetching"))
            media = opened.enter_context(open_media(file, animate=options.animate))
            if media.info.kind not in options.accepts:
                message = f"this is a {media.info.kind} file, where only {' or '.join(options.accepts)} will do"
                raise JobError("invalid_input", message.replace("a image", "an image"))
            self._size = size = _size_shown(media.info, options)
            shown_at = None if options.exact else size
            if not isinstance(media, Video):
                self._check_room(memory, 1)
                self._append(memory, iter([media.read(shown_at)]))
                return Decoded(media.info, FrameBlock("image", 1, size), [])
            start, end, times = whole_window(media, options.choice)
            self._check_room(memory, len(times))
            cuts, began = options.cuts, time.perf_counter()
            if options.choice.segments and cuts is None:
                cuts = media.cuts(start, end, _now_and_then(self._report, SCANNING))
            scan_seconds, parts = time.perf_counter() - began, []
            for segment in segments(media, options.choice, cuts or ()):
                check_pixels_shown(len(segment.frame_times) * math.prod(size))
                parts.append(segment)
                self._report("choosing frames")  # For a long video this reads the whole file, which is not a hang.
            self._append(memory, media.read([] if 0 in options.done else times, shown_at))
            if parts:
                left = (x for part, x in enumerate(parts, 1) if part not in options.done)
                self._frames = media.read([moment for x in left for moment in x.frame_times], shown_at)
                self._open = opened.pop_all()
            shown = FrameBlock("video", len(times), size, times, (start, end))
            return Decoded(media.info.model_copy(update={"frame_times": times}), shown, parts, cuts, scan_seconds)

    def next_segment(self, files: list[BinaryIO], frames: int) -> None:
        with _only_job_errors(), files[0] as memory:
            self._append(memory, islice(self._frames, frames))

    def close(self, files: list[BinaryIO]) -> None:
        self._frames = iter(())
        self._open.close()

    def thumbnail(self, files: list[BinaryIO], side: int, start: float, end: float | None, seconds: float) -> bytes:
        """A JPEG. Of a video, it shows the middle of that part. The process ends if this takes more than `seconds`."""
        os.nice(max(0, THUMBNAIL_NICENESS - os.nice(0)))
        size = (side, side)
        with _only_job_errors(), ExitStack() as opened:
            signal.alarm(max(1, math.ceil(seconds)))  # With no handler it works even inside a C call.
            opened.callback(signal.alarm, 0)
            media = opened.enter_context(open_media(readable(opened.enter_context(files[0]), lambda: None)))
            if isinstance(media, Video):
                # A search must show the frame that matched; any frame will do for a whole video.
                sampling: Sampling = "keyframes" if end is None else "auto"
                (picture,) = media.read(media.pick(1, start, end, sampling=sampling), size)
            else:
                picture = media.read(size)
            picture.thumbnail(size)
            picture.save(jpeg := BytesIO(), "JPEG", quality=80)
            return jpeg.getvalue()

    def _check_room(self, memory: BinaryIO, frames: int) -> None:
        check_pixels_shown(memory.seek(0, os.SEEK_END) // 3 + frames * math.prod(self._size))

    def _append(self, memory: BinaryIO, pictures: Iterator[Image.Image]) -> None:
        with open(memory.fileno(), "ab", closefd=False) as out:
            for index, picture in enumerate(pictures):
                out.write(picture.resize(self._size, Image.Resampling[self._decode_options.resample.upper()]).tobytes())
                if index:
                    self._report("decoding")


def _cap_memory() -> None:
    """An allocation past the cap fails. A lower limit stays."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and not 0 <= soft <= MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard))


if __name__ == "__main__":
    _cap_memory()
    answer_calls(FileDecoder)
