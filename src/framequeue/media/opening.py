"""Tell a picture from a video by its content."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO

from framequeue.jobs.errors import JobError
from framequeue.media.demuxer import Demuxer
from framequeue.media.picture import Picture, is_picture
from framequeue.media.refusals import refusing_bad_content, truncated
from framequeue.media.truncation import is_cut_short
from framequeue.media.video import Video


@contextmanager
def open_media(file: BinaryIO) -> Iterator[Picture | Video]:
    """Open a seekable binary file, which stays open afterwards. Bad content raises `JobError`."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise JobError("empty_file", "The file is empty.")
    if is_cut_short(file, size):
        raise truncated()
    if is_picture(file):
        yield Picture(file)
        return
    with refusing_bad_content():
        demuxer = Demuxer(file, size)
    with closing(demuxer):
        yield Video(demuxer)
