"""The box structure that MP4, MOV, HEIC and AVIF files share."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

FIRST_BOXES = (b"ftyp", b"moov", b"mdat")


class Box(NamedTuple):
    kind: bytes
    start: int  # of its content
    end: int


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def boxes(file: BinaryIO, start: int, end: int) -> Iterator[Box]:
    """The boxes between two offsets. The last may claim to reach past `end`."""
    while start + 8 <= end:
        header = read_at(file, start, 16)
        length, header_length = int.from_bytes(header[:4]), 8
        if length == 1:
            length, header_length = int.from_bytes(header[8:]), 16
        elif length == 0:
            length = end - start
        if length < header_length:
            return
        yield Box(header[4:8], start + header_length, start + length)
        start += length


def nested_boxes(file: BinaryIO, start: int, end: int, *path: bytes) -> Iterator[Box]:
    """The boxes reached by following a path of kinds."""
    for box in boxes(file, start, end):
        if box.kind == path[0] and len(path) == 1:
            yield box
        elif box.kind == path[0]:
            version_and_flags = 4 if box.kind == b"meta" else 0
            yield from nested_boxes(file, box.start + version_and_flags, min(box.end, end), *path[1:])
