"""Find a cut file from its container's own lengths: FFmpeg plays what is left of one without complaint.

A file that falls short of its own header is refused. A recording whose header gives no length may end anywhere.
"""

import re
import struct
from typing import BinaryIO, NamedTuple

from framequeue.media import ebml
from framequeue.media.boxes import FIRST_BOXES, boxes, nested_boxes, read_at
from framequeue.media.refusals import truncated

_MATROSKA_INFO, _CLOCK, _DURATION = 0x1549A966, 0x2AD7B1, 0x4489
_ASF_MAGIC = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
_FLV_TAGS = (b"\x08", b"\x09", b"\x12")  # audio, video, metadata
_PACK_START = b"\x00\x00\x01\xba"
_TRANSPORT_SYNC = b"\x47"
# The first sync byte's offset and the packet length: plain, camcorder (M2TS) and error-corrected.
_TRANSPORT_LAYOUTS = ((0, 188), (4, 192), (0, 204))


class Ending(NamedTuple):
    size: int  # The bytes to give to the demuxer.
    inside_block: bool = False  # An open-ended recording stops in the middle of its last block.
    promised_seconds: float = 0  # What the header of such a recording says that it lasts, if anything.


def check_ending(file: BinaryIO, head: bytes, size: int) -> Ending:
    if head[4:8] in FIRST_BOXES:
        return _boxes_ending(file, size)
    if head.startswith(ebml.MAGIC):
        return _matroska_ending(file, size)
    if head.startswith(b"FLV\x01"):
        return _flv_ending(file, head, size)
    if head.startswith(b"RIFF") and head[8:12] in (b"AVI ", b"WEBP") and _riff_cut(file, size):
        raise truncated()
    if head.startswith(_ASF_MAGIC) and _asf_cut(file, size):
        raise truncated()
    if head.startswith(_PACK_START):
        return Ending(size, _program_stream_cut(file, size))
    if layout := transport_layout(head):
        offset, length = layout
        return Ending(size, read_at(file, size - size % length + offset, 1) == _TRANSPORT_SYNC)
    return Ending(size)


def transport_layout(head: bytes) -> tuple[int, int] | None:
    """For an MPEG transport stream, the offset of its first sync byte and the length of its packets."""
    return next(((at, step) for at, step in _TRANSPORT_LAYOUTS if head[at::step][:5] == _TRANSPORT_SYNC * 5), None)


def _boxes_ending(file: BinaryIO, size: int) -> Ending:
    described = is_cut = False
    fragment = None  # Where one starts whose data has not come.
    for box in boxes(file, 0, size):
        fragment = box.start - 8 if box.kind == b"moof" else None if box.kind == b"mdat" else fragment
        # Any other overlong "box" is a trailer, which some phones append.
        if is_cut := box.end > size and box.kind in (b"moov", b"meta", b"moof", b"mdat"):
            break
        described |= box.kind in (b"moov", b"meta")
    if described and not (is_cut or fragment):
        return Ending(size)
    if described and _is_open_ended(file, size):
        return Ending(fragment or size, inside_block=True)
    raise truncated()


def _is_open_ended(file: BinaryIO, size: int) -> bool:
    """Whether an MP4 is in fragments, with neither a total duration nor an index of them all."""
    for _, start, end in nested_boxes(file, 0, size, b"moov", b"mvex"):
        has_total = any(
            any(read_at(file, x.start + 4, x.end - x.start - 4)) for x in nested_boxes(file, start, end, b"mehd")
        )
        # An index of one fragment takes 44 bytes at most.
        return not (has_total or any(x.end - x.start > 44 for x in nested_boxes(file, 0, size, b"sidx")))
    return False


def _matroska_ending(file: BinaryIO, size: int) -> Ending:
    is_open = is_cut = False
    for element in ebml.elements(file, 0, size):
        is_cut = (element.end or element.start) > size
        if element.id == ebml.SEGMENT and not (is_open := is_open or element.end is None):
            break  # the segment holds everything
    if not is_cut:
        return Ending(size)
    if not is_open:
        raise truncated()
    for info in ebml.header_elements(file, 0, size, ebml.SEGMENT, _MATROSKA_INFO):
        numbers = ebml.numbers(file, info)
        if duration := numbers.get(_DURATION):
            (ticks,) = struct.unpack(">f" if len(duration) == 4 else ">d", duration)
            return Ending(size, True, ticks * (int.from_bytes(numbers.get(_CLOCK, b"")) or 10**6) / 1e9)
    return Ending(size, True)


def _flv_ending(file: BinaryIO, head: bytes, size: int) -> Ending:
    offset = int.from_bytes(head[5:9]) + 4
    while (header := read_at(file, offset, 4))[:1] in _FLV_TAGS:
        offset += 11 + int.from_bytes(header[1:]) + 4
    if offset - 4 <= size:  # The last four bytes only repeat the tag's length.
        return Ending(size)
    if (duration := re.search(rb"(?s)\0\x08duration\0(.{8})", head)) and any(duration[1]):
        raise truncated()
    return Ending(size, inside_block=True)


def _riff_cut(file: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := read_at(file, offset, 8)).startswith(b"RIFF"):  # a large AVI has several
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            return False
        offset += 8 + length
    return offset > size


def _asf_cut(file: BinaryIO, size: int) -> bool:
    """Only the header and the data that follows it are needed, not the index after them."""
    header_length = int.from_bytes(read_at(file, 16, 8), "little")
    data_length = int.from_bytes(read_at(file, min(header_length + 16, size), 8), "little")
    return header_length + data_length > size


def _program_stream_cut(file: BinaryIO, size: int) -> bool:
    tail = read_at(file, max(0, size - 2**17), 2**17)
    offset = max(0, tail.rfind(_PACK_START))
    while (offset := tail.find(b"\x00\x00\x01", offset)) >= 0:
        if tail[offset + 3 : offset + 4] > b"\xba":  # a packet, with its length
            offset += 6 + int.from_bytes(tail[offset + 4 : offset + 6])
        else:
            offset += 12 if tail.startswith(_PACK_START, offset) else 4
        if offset > len(tail):
            return True
    return False
