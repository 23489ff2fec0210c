"""Bring 8-bit pixels to opaque sRGB, from an ICC profile or from the colour tags of video, HEIF and PNG."""

from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

from framequeue.media.background import flattened

Floats = NDArray[np.float64]

# Codes are those of ITU-T H.273. Primaries are the x and y of red, green and blue.
LINEAR, SRGB_CURVE, PQ, HLG = 8, 13, 16, 18
_SRGB_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_P3_PRIMARIES = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_BT2020_PRIMARIES = ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))
_WIDE_PRIMARIES = {9: _BT2020_PRIMARIES, 11: _P3_PRIMARIES, 12: _P3_PRIMARIES}
_D65 = (0.3127, 0.3290)

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_KNEE = 0.6  # of reference white: darker tones keep their level, and brighter ones share the rest
_TABLE_SIDE = 65


class ColourTags(NamedTuple):
    primaries: int
    transfer: int


def to_srgb(image: Image.Image, profile: bytes | None = None, tags: ColourTags | None = None) -> Image.Image:
    """From mode L, LA, RGB, RGBA or CMYK. An RGB picture that needs nothing is not copied."""
    alpha = None
    if image.mode in ("LA", "RGBA"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    table = _tag_table(tags) if tags else None
    if table is None and profile and (transform := _profile_transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if table is not None:
        image = image.filter(table)
    return image if alpha is None else flattened(image, alpha)


def srgb_signal(light: Floats) -> Floats:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is unreadable, is for another mode, or is one of the many spellings of sRGB."""
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colours = np.rint(_colour_grid(9) * 255)[np.newaxis]
        converted = transform.apply(Image.fromarray(colours.astype(np.uint8)))
        if np.abs(np.asarray(converted) - colours).mean() < 0.25:
            return None
    return transform


@lru_cache(maxsize=4)
def _tag_table(tags: ColourTags) -> ImageFilter.Color3DLUT | None:
    """None for ordinary tags: standard-range video is taken as sRGB, as browsers take it."""
    is_hdr = tags.transfer in (PQ, HLG)
    if not (is_hdr or tags.transfer == LINEAR or tags.primaries in _WIDE_PRIMARIES):
        return None
    usual = _BT2020_PRIMARIES if is_hdr and tags.primaries != 1 else _SRGB_PRIMARIES
    to_xyz = _rgb_to_xyz(_WIDE_PRIMARIES.get(tags.primaries, usual))
    light = _light(_colour_grid(_TABLE_SIDE), tags.transfer, luminance_weights=to_xyz[1])
    light = light @ np.linalg.solve(_rgb_to_xyz(_SRGB_PRIMARIES), to_xyz).T
    light = (_roll_off(light) if is_hdr else light).clip(0, 1)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, srgb_signal(light).astype(np.float32))


def _colour_grid(side: int) -> Floats:
    """Evenly spaced colours, red changing fastest."""
    return np.indices((side, side, side)).reshape(3, -1)[::-1].T / (side - 1)


def _rgb_to_xyz(primaries: tuple[tuple[float, float], ...]) -> Floats:
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    matrix: Floats = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
    return matrix


def _light(signal: Floats, transfer: int, luminance_weights: Floats) -> Floats:
    """Displayed light, where 1 is reference white. The HDR curves are those of ITU-R BT.2100."""
    if transfer == LINEAR:
        return signal
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    elif transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = 1000 * scene * (scene @ luminance_weights)[:, np.newaxis] ** 0.2
    else:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(nits / _REFERENCE_WHITE_NITS)


def _roll_off(light: Floats) -> Floats:
    """Compress highlights by their brightest channel, which keeps their hue."""
    excess = (light.max(axis=1, keepdims=True) - _KNEE).clip(0)
    room = 1 - _KNEE
    return np.asarray(light * (_KNEE + room * excess / (excess + room)) / (_KNEE + excess))
