"""Sizes: before and after turning upright, and how far a picture may be reduced."""

from PIL.Image import Image, Resampling, Transpose

Size = tuple[int, int]

# A cheap reduction leaves at least this many times the final size, so the caller's filter sets the result.
REDUCTION_MARGIN = 3

EXIF_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (Transpose.ROTATE_90, Transpose.ROTATE_270, Transpose.TRANSPOSE, Transpose.TRANSVERSE)


def turned(size: Size, turn: Transpose | None) -> Size:
    """The upright size of a stored one, or the reverse."""
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def least_stored_size(shown_at: Size, turn: Transpose | None) -> Size:
    width, height = turned(shown_at, turn)
    return width * REDUCTION_MARGIN, height * REDUCTION_MARGIN


def reduced(image: Image, least: Size, extent: tuple[float, float] | None = None) -> Image:
    """Average whole blocks of pixels, down to no less than `least`.

    `extent` is the picture's true size, where an earlier reduction rounded it up.
    """
    width, height = extent or image.size
    factor = max(1, min(image.width // least[0], image.height // least[1]))
    if factor > 1:
        image = image.reduce(factor)
    # Left in, the part of a pixel that rounding up added would shift the picture.
    extent = (width / factor, height / factor)
    return image if extent == image.size else image.resize(image.size, Resampling.BICUBIC, box=(0, 0, *extent))
