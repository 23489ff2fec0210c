"""What goes behind a transparent picture."""

import numpy as np
from PIL import Image, ImageFilter

_GREYS = (255, 0, 128)  # In order of preference.
_LEAST_CONTRAST = 56
_MOST_LOST = 0.3  # Of the rim.
_JUDGED_AT = 256  # So that a reduced picture gets the same background as the whole one.
_RIM_PIXELS = 10  # Wide enough that a cut-out's pale fringe is not taken for its colour.


def flattened(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """An RGB picture over white, or over black or grey where white would hide it."""
    if alpha.getextrema() == (255, 255):
        return image
    return Image.composite(image, Image.new("RGB", image.size, (_background(image, alpha),) * 3), alpha)


def _background(image: Image.Image, alpha: Image.Image) -> int:
    """Only the rim counts: a white shirt under a dark coat shows on any background."""
    small = Image.merge("LA", (image.convert("L"), alpha)).reduce(max(1, max(image.size) // _JUDGED_AT))
    brightness, cover = small.split()
    rim = np.asarray(cover) * (255 - np.asarray(cover.filter(ImageFilter.BoxBlur(_RIM_PIXELS)), np.float32))
    levels = np.asarray(brightness, np.int16)
    lost = {grey: rim[np.abs(levels - grey) < _LEAST_CONTRAST].sum() for grey in _GREYS}
    return min(_GREYS, key=lambda grey: max(lost[grey], _MOST_LOST * rim.sum()))
