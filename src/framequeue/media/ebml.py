"""The element structure of Matroska and WebM files."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from framequeue.media.boxes import read_at

MAGIC = b"\x1a\x45\xdf\xa3"
SEGMENT, CLUSTER = 0x18538067, 0x1F43B675


class Element(NamedTuple):
    id: int
    start: int  # of its content
    end: int | None  # None where a live recorder left it open


def elements(file: BinaryIO, start: int, end: int) -> Iterator[Element]:
    """The elements between two offsets, with those inside an open one. The last may claim to reach past `end`."""
    while start < end:
        header = read_at(file, start, 12).ljust(12, b"\x80")
        id_width = 9 - header[0].bit_length()
        length_width = 9 - header[id_width].bit_length()
        if id_width > 4 or length_width > 8:
            return  # padding or damage, which is the demuxer's to judge
        unknown = (1 << 7 * length_width) - 1
        length = int.from_bytes(header[id_width : id_width + length_width]) & unknown
        start += id_width + length_width
        yield Element(int.from_bytes(header[:id_width]), start, None if length == unknown else start + length)
        start += 0 if length == unknown else length


def header_elements(file: BinaryIO, start: int, end: int, *path: int) -> Iterator[Element]:
    """The elements before the first frames that are reached by following a path of ids."""
    for element in elements(file, start, end):
        if element.id == CLUSTER:
            return
        if element.id == path[0] and len(path) == 1:
            yield element
        elif element.id == path[0]:
            yield from header_elements(file, element.start, min(element.end or end, end), *path[1:])


def numbers(file: BinaryIO, parent: Element) -> dict[int, bytes]:
    """The children that are short enough to be numbers, by id."""
    children = elements(file, parent.start, parent.end or parent.start)
    return {id: read_at(file, start, end - start) for id, start, end in children if end and end - start <= 8}
