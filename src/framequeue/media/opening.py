"""Choose a file's reader by its content."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import BinaryIO

from framequeue.media.boxes import read_at
from framequeue.media.pictures import jpeg
from framequeue.media.pictures.camera_raw import RawPicture, is_camera_raw
from framequeue.media.pictures.picture import Picture
from framequeue.media.pictures.pillow_formats import PillowPicture, pillow_formats
from framequeue.media.refusals import refusing_bad_content
from framequeue.media.truncation import check_ending
from framequeue.media.videos.animation import Animation, frame_durations
from framequeue.media.videos.demuxer import Demuxer
from framequeue.media.videos.stream import Stream
from framequeue.media.videos.video import Video
from framequeue.schema.errors import JobError

_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_THREE_FRAMES_BYTES = 2**26


@contextmanager
def open_media(file: BinaryIO, *, animate: bool = True) -> Iterator[Picture | Video]:
    """Open a seekable binary file, which stays open afterwards. Bad content raises `JobError`.

    An animated GIF, WebP, PNG or AVIF is a video. With `animate=False` it is a picture: its first frame.
    """
    with ExitStack() as opened:
        with refusing_bad_content():
            media = _open(file, opened, animate)
        yield media


def _open(file: BinaryIO, opened: ExitStack, animate: bool) -> Picture | Video:
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise JobError("empty_file", "The file is empty.")
    head = read_at(file, 0, 1024)
    ending = check_ending(file, head, size)

    def stream(format: str | None = None) -> Video:
        return Video(Stream(opened.enter_context(closing(Demuxer(file, ending, format)))))

    if head.startswith(jpeg.START):
        data = read_at(file, 0, min(size, _THREE_FRAMES_BYTES))
        return stream("mjpeg") if jpeg.is_motion_jpeg(data) else jpeg.JpegPicture(data + file.read())
    if is_camera_raw(file, head):
        return RawPicture(read_at(file, 0, size))
    # These two libraries are slow to import, and few files need them.
    if head.startswith(_JPEG_XL):
        from framequeue.media.pictures.jpeg_xl import open_jpeg_xl

        return open_jpeg_xl(read_at(file, 0, size))
    if head.startswith(b"8BPS"):
        from framequeue.media.pictures.photoshop import PhotoshopPicture

        return PhotoshopPicture(file)
    if animate and len(durations := frame_durations(file, head)) > 1:
        return Video(Animation(file, durations))
    if animate and head[4:12] == b"ftypavis":
        return stream()
    return PillowPicture(file) if pillow_formats(head) else stream()
