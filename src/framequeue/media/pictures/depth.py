"""Bring every Pillow mode to plain 8-bit channels."""

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin


def to_8_bit(image: Image.Image) -> Image.Image:
    """The picture in mode L, LA, RGB, RGBA or CMYK."""
    if image.mode.startswith(("I", "F")):
        return _scaled_grey(image)
    if image.mode == "CMYK":
        return image
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if image.has_transparency_data else "")
    return image if image.mode == mode else image.convert(mode)


def _scaled_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255."""
    tags = dict(image.tag_v2) if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    stored = np.asarray(image)
    levels = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and 32-bit integers state no range: take the usual one that fits, overshoot allowed.
        peak = float(levels.max())
        white = next((usual for usual in (1, 255, 65535) if peak <= usual * 1.5), peak)
    levels *= 255 / white
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 255 - levels
    grey = Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(stored != image.info["transparency"]))
    return grey
