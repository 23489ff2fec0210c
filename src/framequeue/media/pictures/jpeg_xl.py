"""JPEG XL. imagecodecs gives bare samples, so their meaning is asked of the libjxl that it brings."""

import ctypes
from ctypes import byref, c_double, c_size_t, c_uint32, c_void_p
from io import BytesIO
from typing import NamedTuple

import imagecodecs
import numpy as np
from imagecodecs import _jpegxl
from PIL import Image

from framequeue.media.boxes import boxes
from framequeue.media.colour import HLG, LINEAR, PQ, SRGB_CURVE, ColourTags, srgb_signal
from framequeue.media.geometry import EXIF_TURNS, Size, reduced
from framequeue.media.pictures.jpeg import JpegPicture
from framequeue.media.pictures.picture import Picture
from framequeue.media.refusals import corrupt, truncated, unsupported

_NEED_MORE_INPUT, _COLOUR_ENCODING, _OF_THE_SAMPLES, _CUSTOM = 2, 0x100, 1, 2

_libjxl = ctypes.CDLL(_jpegxl.__file__)
_libjxl.JxlDecoderCreate.restype = c_void_p


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("have_container", "xsize", "ysize", "bits_per_sample")),
        ("before", c_uint32 * 7),
        ("have_animation", c_uint32),
        ("orientation", c_uint32),
        ("after", c_uint32 * 64),
    )


class _ColourEncoding(ctypes.Structure):
    _fields_ = (
        ("white", c_double * 3),
        ("primaries", c_uint32),
        ("custom_primaries", c_double * 6),
        ("transfer_function", c_uint32),
        ("after", c_double * 2),
    )


class _Header(NamedTuple):
    info: _BasicInfo
    tags: ColourTags | None
    profile: bytes | None


def open_jpeg_xl(data: bytes) -> Picture:
    header = _read_header(data)
    if header.info.have_animation:
        raise unsupported("animated JPEG XL is not supported; convert it to a video")
    picture = _JpegXlPicture(data, header)  # It checks the size, before anything is decoded.
    if header.info.have_container and any(box.kind == b"jbrd" for box in boxes(BytesIO(data), 0, len(data))):
        return JpegPicture(bytes(imagecodecs.jpegxl_decode_jpeg(data, numthreads=1)))  # It can be read reduced.
    return picture


def _read_header(data: bytes) -> _Header:
    decoder = c_void_p(_libjxl.JxlDecoderCreate(None))
    try:
        _libjxl.JxlDecoderSetKeepOrientation(decoder, 1)
        _libjxl.JxlDecoderSubscribeEvents(decoder, _COLOUR_ENCODING)
        _libjxl.JxlDecoderSetInput(decoder, data, c_size_t(len(data)))
        if (status := _libjxl.JxlDecoderProcessInput(decoder)) != _COLOUR_ENCODING:
            raise truncated() if status == _NEED_MORE_INPUT else corrupt("its header is not valid")
        info, colour, size = _BasicInfo(), _ColourEncoding(), c_size_t()
        _libjxl.JxlDecoderGetBasicInfo(decoder, byref(info))
        _libjxl.JxlDecoderGetColorAsEncodedProfile(decoder, _OF_THE_SAMPLES, byref(colour))  # Zeros if it has none.
        if colour.primaries != _CUSTOM and colour.transfer_function in (LINEAR, SRGB_CURVE, PQ, HLG):
            return _Header(info, ColourTags(colour.primaries, colour.transfer_function), None)
        _libjxl.JxlDecoderGetICCProfileSize(decoder, _OF_THE_SAMPLES, byref(size))
        profile = ctypes.create_string_buffer(size.value)
        _libjxl.JxlDecoderGetColorAsICCProfile(decoder, _OF_THE_SAMPLES, profile, size)
        return _Header(info, None, profile.raw)
    finally:
        _libjxl.JxlDecoderDestroy(decoder)


class _JpegXlPicture(Picture):
    def __init__(self, data: bytes, header: _Header) -> None:
        info, tags, profile = header
        self._data, self._depth = data, info.bits_per_sample
        self._is_linear = tags is not None and tags.transfer == LINEAR
        if tags and self._is_linear:  # In 8 bits, linear light would lose the dark tones.
            tags = tags._replace(transfer=SRGB_CURVE)
        super().__init__((info.xsize, info.ysize), EXIF_TURNS.get(info.orientation), profile, tags)

    def _decode(self, least: Size) -> Image.Image:
        try:
            samples = imagecodecs.jpegxl_decode(self._data, 0, keeporientation=True)
        except imagecodecs.JpegxlError as error:
            raise truncated() if "NEED_MORE_INPUT" in str(error) else error from None
        if samples.shape[:2] != self._stored_size[::-1]:
            samples = samples[0]  # Grey, before channels that are not shown.
        white = 1 if samples.dtype.kind == "f" else 2**self._depth - 1
        if white != 255 or self._is_linear:
            levels = np.nan_to_num(samples / np.float32(white), copy=False).clip(0, 1)
            if self._is_linear:
                colour = levels[..., :-1] if levels.ndim == 3 and levels.shape[2] in (2, 4) else levels
                colour[:] = srgb_signal(colour)
            samples = (levels * 255 + 0.5).astype(np.uint8)
        return reduced(Image.fromarray(samples), least)
