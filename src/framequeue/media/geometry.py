"""Sizes: before and after turning upright, and how far a picture may be reduced."""

from PIL.Image import Transpose

Size = tuple[int, int]

# A cheap reduction leaves at least this many times the final size, so the caller's filter sets the result.
REDUCTION_MARGIN = 3

_SIDEWAYS = (Transpose.ROTATE_90, Transpose.ROTATE_270, Transpose.TRANSPOSE, Transpose.TRANSVERSE)


def turned(size: Size, turn: Transpose | None) -> Size:
    """The upright size of a stored one, or the reverse."""
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def least_stored_size(shown_at: Size, turn: Transpose | None) -> Size:
    width, height = turned(shown_at, turn)
    return width * REDUCTION_MARGIN, height * REDUCTION_MARGIN


def reduction_factors(size: Size, least: Size) -> Size:
    return max(1, size[0] // least[0]), max(1, size[1] // least[1])
