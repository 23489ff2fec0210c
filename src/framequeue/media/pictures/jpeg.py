"""JPEG. Decoders fill in missing data silently, so each file is decoded by one that reports what it found."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from framequeue.media.geometry import Size, reduced
from framequeue.media.pictures.picture import Picture
from framequeue.media.pictures.pillow_formats import open_image, upright_turn
from framequeue.media.refusals import truncated

START = b"\xff\xd8\xff"
_END, _EXIF = b"\xff\xd9", b"Exif\0\0"
_SCAN, _TABLES = 0xDA, (0xC4, 0xCC, 0xDB, 0xDD)
_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
_PROGRESSIVE, _LOSSLESS = (0xC2, 0xCA), 0xC3
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Neither an escaped 0xFF, a restart nor filling.
_MISSING_DATA = re.compile("premature end of data segment|instead of RST")
# Zeros decode as a pattern. A scan's own last bytes may be zero, so a few of a run are kept.
_ZERO_RUN, _ZEROS_KEPT = bytes(64), 4
_LONGEST_PADDING = 4096  # Between the frames of a stream.


class _Segment(NamedTuple):
    marker: int
    start: int
    header: bytes  # From the marker on.
    end: int  # After its coded data, if it is a scan.


class JpegPicture(Picture):
    def __init__(self, data: bytes) -> None:
        try:
            header = open_image(BytesIO(data))
        except SyntaxError:  # Pillow gives up on some cameras' EXIF, for the sake of a resolution that nobody needs.
            header = open_image(BytesIO(hidden := data.replace(_EXIF, bytes(len(_EXIF)), 1)))
            header.info["exif"] = next(x.header[4:] for x in _segments(data) if x.header.startswith(_EXIF, 4))
            data = hidden
        self._data, self._mode = data, header.mode
        super().__init__(header.size, upright_turn(header), header.info.get("icc_profile"))

    def _decode(self, least: Size) -> Image.Image:
        width, height = self._stored_size
        scale = next((x for x in (8, 4, 2) if width >= x * least[0] and height >= x * least[1]), 1)
        size = (-(-width // scale), -(-height // scale))
        image = self._decode_flawless(size) or self._decode_flawed(scale)
        return reduced(image, least, (width / scale, height / scale) if image.size == size else None)

    def _decode_flawless(self, size: Size) -> Image.Image | None:
        space, layout = {"L": ("GRAY", "L"), "RGB": ("RGBX", "RGBX"), "CMYK": ("CMYK", "CMYK;I")}[self._mode]
        # Of a lossless file, simplejpeg would write the full size into a buffer for the reduced one.
        if any(x.marker == _LOSSLESS for x in _segments(self._data, stop_at_scan=True)):
            return None
        with suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(self._data, space, min_width=size[0], min_height=size[1])
            return Image.frombytes(self._mode, (pixels.shape[1], pixels.shape[0]), pixels.data, "raw", layout)
        return None

    def _decode_flawed(self, scale: int) -> Image.Image:
        """Most flaws leave every pixel there: stray bytes, a missing end marker, odd values in a header."""
        segments = list(_segments(self._data))
        if _lacks_data(self._data, segments):
            raise truncated()
        end = max(x.end for x in segments if x.marker == _SCAN)
        image = open_image(BytesIO(self._data[:end] + _END))
        image.draft(None, (image.width // scale, image.height // scale))
        return image.copy()


def _segments(data: bytes, start: int = 0, *, stop_at_scan: bool = False) -> Iterator[_Segment]:
    """The segments of the picture at `start`, up to its end marker or the first thing that cannot belong to it."""
    at, scanned = start + 2, False
    while found := _MARKER.search(data, at):
        at, marker = found.start(), found[0][1]
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if end > len(data) or marker == _END[1] or (scanned and marker not in (_SCAN, *_TABLES, 0xFE)):
            return
        header = data[at:end]
        if marker == _SCAN:
            if stop_at_scan or len(header) < 10 or len(header) != 8 + 2 * header[4]:
                return
            scanned, end = True, following.start() if (following := _MARKER.search(data, end)) else len(data)
        yield _Segment(marker, at, header, end)
        at = end


def _lacks_data(data: bytes, segments: list[_Segment]) -> bool:
    """Only a decoder's first complaint is told, so it is given a copy with nothing harmless to complain of."""
    frame = next((x for x in segments if x.marker in _FRAMES), None)
    if frame is None:
        return True
    tidy, coefficients = bytearray(START[:2]), Counter[int]()
    for marker, start, header, end in segments:
        coded = data[start + len(header) : end]
        if marker == _SCAN and frame.marker not in _PROGRESSIVE:
            header = header[:-3] + b"\x00\x3f\x00"  # Samsung's phones write zeros here.
        if marker in (_SCAN, frame.marker, *_TABLES):
            tidy += header + coded
        if marker == _SCAN and not header[-1] & 0x0F:  # It has these coefficients' last bit.
            coefficients.update(dict.fromkeys(header[5:-3:2], header[-2] - header[-3] + 1))
            if coefficients.total() >= 64 * frame.header[9]:
                break
    else:
        return True
    if not (complaint := _complaint(tidy)):
        return False
    if (zeros := tidy.find(_ZERO_RUN, max(0, len(tidy) - len(coded)))) >= 0:
        complaint += _complaint(tidy[: zeros + _ZEROS_KEPT])
    return bool(_MISSING_DATA.search(complaint))


def _complaint(stream: bytearray) -> str:
    try:
        simplejpeg.decode_jpeg(stream + _END, "GRAY")
    except ValueError as error:
        return str(error)
    return ""


def is_motion_jpeg(data: bytes) -> bool:
    """Whether three like pictures follow one another. Photos carry others too: a gain map, a depth map, a preview."""
    first = list(_segments(data, stop_at_scan=True))
    if not first or any(x.header[4:8] == b"MPF\0" for x in first) or not _has_start(data, first[-1].end):
        return False
    frames, at = set(), 0
    for _ in range(3):
        if at < 0 or not (segments := list(_segments(data, at))):
            return False
        frames |= {x.header for x in segments if x.marker in _FRAMES}
        at = data.find(START, segments[-1].end, segments[-1].end + _LONGEST_PADDING)
    return len(frames) == 1


def _has_start(data: bytes, offset: int) -> bool:
    """Every photo is searched, and `bytes.find` would add a twentieth to its decoding."""
    pairs = (np.frombuffer(data, "<u2", (len(data) - at) // 2, at) for at in (offset, offset + 1) if at < len(data))
    return any((some == 0xD8FF).any() for some in pairs)
