"""Animated GIF, WebP and PNG, as videos. Pillow tells a frame's duration only after decoding it, so it is read here."""

import os
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import accumulate
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framequeue.media.boxes import read_at
from framequeue.media.colour import to_srgb
from framequeue.media.geometry import Size, least_stored_size, reduced, turned
from framequeue.media.pictures.depth import to_8_bit
from framequeue.media.pictures.pillow_formats import colour_tags, open_image, upright_turn
from framequeue.media.refusals import truncated
from framequeue.media.videos.timeline import KnownTimeline, Span
from framequeue.schema.errors import JobError

MAX_ANIMATION_PIXELS = 10**10  # A frame is drawn on all those before it, so each may have to be decoded.
# As in browsers, in milliseconds: a frame that asks for next to no time gets a tenth of a second.
_NO_TIME, _USUAL_TIME = 10, 100
_GIF_EXTENSION, _GIF_FRAME, _GIF_END = b"!,;"


def frame_durations(file: BinaryIO, head: bytes) -> list[float]:
    """In milliseconds. A file that is no animation has one or none."""
    if head.startswith((b"GIF87a", b"GIF89a")):
        return list(_gif_durations(read_at(file, 0, -1)))
    if head.startswith(b"RIFF") and head[8:16] == b"WEBPVP8X":
        return list(_webp_durations(file))
    return list(_png_durations(file)) if head.startswith(b"\x89PNG") else []


def _gif_durations(data: bytes) -> Iterator[float]:
    def palette_bytes(at: int) -> int:
        flags = int.from_bytes(data[at : at + 1])
        return 6 << (flags & 7) if flags & 0x80 else 0

    def after_blocks(at: int) -> int:
        while at < len(data) and data[at]:
            at += 1 + data[at]
        return at + 1

    at, duration = 13 + palette_bytes(10), 0
    while at < len(data) and (kind := data[at]) != _GIF_END:
        if kind == _GIF_FRAME:
            yield duration
            at, duration = after_blocks(at + 11 + palette_bytes(at + 9)), 0
        elif kind == _GIF_EXTENSION:
            if data[at + 1 : at + 2] == b"\xf9":
                duration = 10 * int.from_bytes(data[at + 4 : at + 6], "little")
            at = after_blocks(at + 2)
        else:  # A stray byte, which Pillow steps over too.
            at += 1
        if kind == _GIF_FRAME and at > len(data) + 1:
            raise truncated()


def _webp_durations(file: BinaryIO) -> Iterator[float]:
    at, end = 12, 8 + int.from_bytes(read_at(file, 4, 4), "little")
    while at < end and len(chunk := read_at(file, at, 24)) == 24:
        if chunk.startswith(b"ANMF"):
            yield int.from_bytes(chunk[20:23], "little")
        at += 8 + (int.from_bytes(chunk[4:8], "little") + 1) // 2 * 2


def _png_durations(file: BinaryIO) -> Iterator[float]:
    at, is_animated = 8, False
    while len(chunk := read_at(file, at, 32)) >= 8:
        kind = chunk[4:8]
        if kind == b"IEND" or (kind == b"IDAT" and not is_animated):
            return
        is_animated |= kind == b"acTL"
        if kind == b"fcTL" and is_animated:
            yield 1000 * int.from_bytes(chunk[28:30]) / (int.from_bytes(chunk[30:]) or 100)
        at += 12 + int.from_bytes(chunk[:4])
    if at > file.seek(0, os.SEEK_END):
        raise truncated()


class Animation:
    ticks_per_second = 1e6

    def __init__(self, file: BinaryIO, durations: list[float]) -> None:
        self._data = read_at(file, 0, -1)
        image = open_image(BytesIO(self._data))
        if len(durations) * image.width * image.height > MAX_ANIMATION_PIXELS:
            found = f"{len(durations):,} frames of {image.width} x {image.height}"
            raise JobError("too_large", f"The animation has {found}; the limit is {MAX_ANIMATION_PIXELS:,} pixels.")
        self._turn, self._tags = upright_turn(image), colour_tags(image, file)
        self._profile = image.info.get("icc_profile")
        self._posters = int(image.info.get("default_image", False))  # A PNG's picture for viewers that do not animate.
        self.size = turned(image.size, self._turn)
        *starts, end = accumulate((round(1000 * (x if x > _NO_TIME else _USUAL_TIME)) for x in durations), initial=0)
        self._starts = array("q", starts)
        self.timeline = KnownTimeline(Span(self._starts, self._starts, 0, end))

    def images_at(self, ticks: Iterable[int], shown_at: Size | None) -> Iterator[Image.Image]:
        source = open_image(BytesIO(self._data))
        for tick in ticks:
            source.seek(self._posters + bisect_left(self._starts, tick))
            image = to_8_bit(source.copy())
            if shown_at:
                image = reduced(image, least_stored_size(shown_at, self._turn))
            image = to_srgb(image, self._profile, self._tags)
            image.info = {}
            yield image if self._turn is None else image.transpose(self._turn)

    def miniatures(self, start: int, size: Size, *, skim: bool) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        for tick, image in zip(self._starts, self.images_at(self._starts, size), strict=True):
            yield tick, np.asarray(image.resize(size, Image.Resampling.BOX))
