"""Find a cut file from its container's own lengths: FFmpeg plays what is left of one without complaint."""

from typing import BinaryIO

from framequeue.media.boxes import FIRST_BOXES, boxes, read_at

_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_ASF_MAGIC = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
_FLV_TAGS = (b"\x08", b"\x09", b"\x12")  # audio, video, metadata
_PACK_START = b"\x00\x00\x01\xba"
_TRANSPORT_SYNC = b"\x47"
# The first sync byte's offset and the packet length: plain, camcorder (M2TS) and error-corrected.
_TRANSPORT_LAYOUTS = ((0, 188), (4, 192), (0, 204))


def is_cut_short(file: BinaryIO, size: int) -> bool:
    head = read_at(file, 0, 1024)
    if head[4:8] in FIRST_BOXES:
        return _boxes_cut(file, size)
    if head.startswith(_MATROSKA_MAGIC):
        return _matroska_cut(file, size)
    if head.startswith(b"RIFF") and head[8:12] in (b"AVI ", b"WEBP"):
        return _riff_cut(file, size)
    if head.startswith(b"FLV\x01"):
        return _flv_cut(file, size)
    if head.startswith(_ASF_MAGIC):
        return _asf_cut(file, size)
    if head.startswith(_PACK_START):
        return _program_stream_cut(file, size)
    for offset, length in _TRANSPORT_LAYOUTS:
        if head[offset::length][:5] == _TRANSPORT_SYNC * 5:
            return read_at(file, size - size % length + offset, 1) == _TRANSPORT_SYNC  # a part of a packet
    return False


def _boxes_cut(file: BinaryIO, size: int) -> bool:
    described = awaits_data = False
    for box in boxes(file, 0, size):
        # Any other overlong "box" is a trailer, which some phones append.
        if box.end > size and box.kind in (b"moov", b"meta", b"moof", b"mdat"):
            return True
        described |= box.kind in (b"moov", b"meta")
        awaits_data = box.kind == b"moof" or (awaits_data and box.kind != b"mdat")
    return awaits_data or not described


def _matroska_cut(file: BinaryIO, size: int) -> bool:
    """Step over elements of known length, and into those that a live recorder left open."""
    offset = 0
    while offset < size:
        header = read_at(file, offset, 12).ljust(12, b"\x80")
        id_width = 9 - header[0].bit_length()
        length_width = 9 - header[id_width].bit_length()
        if id_width > 4 or length_width > 8:
            return False  # padding or damage, which is the demuxer's to judge
        unknown = (1 << 7 * length_width) - 1
        length = int.from_bytes(header[id_width : id_width + length_width]) & unknown
        offset += id_width + length_width + (0 if length == unknown else length)
        if header.startswith(b"\x18\x53\x80\x67") and length != unknown:
            break  # the segment holds everything
    return offset > size


def _riff_cut(file: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := read_at(file, offset, 8)).startswith(b"RIFF"):  # a large AVI has several
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            return False
        offset += 8 + length
    return offset > size


def _flv_cut(file: BinaryIO, size: int) -> bool:
    offset = int.from_bytes(read_at(file, 5, 4)) + 4
    while (header := read_at(file, offset, 4))[:1] in _FLV_TAGS:
        offset += 11 + int.from_bytes(header[1:]) + 4
    return offset - 4 > size  # the last four bytes only repeat the tag's length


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
