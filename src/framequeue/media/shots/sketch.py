"""A frame at the size at which shots are told apart, and how much two of them differ."""

import math
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SKETCH_SIZE = _WIDTH, _HEIGHT = 48, 32  # whatever the video's shape
_BLOCK, _SEARCH = 8, 2  # Each block of so many pixels a side may have moved so far, beyond the camera's own move.
_NOISE = 8  # In levels. Stretching a nearly flat frame to full contrast would show only its noise.
_SURE_MOVE = 0.14  # A peak of the phase correlation that chance seldom gives.
_TAPER = np.outer(np.hanning(_HEIGHT), np.hanning(_WIDTH)) ** 0.5


class Sketch:
    def __init__(self, time: float, pixels: NDArray[np.uint8]) -> None:
        """`pixels` are RGB, of `SKETCH_SIZE`."""
        self.time = time
        self.brightness = float(pixels.mean())
        self.levels: Floats = pixels.astype(np.float32) - self.brightness
        self.contrast = length(self.levels) / math.sqrt(self.levels.size)
        self.pattern: Floats = self.levels / (self.contrast + _NOISE)  # The same under more or less light.

    @cached_property
    def edges(self) -> Floats:
        across, down = self.levels[:, 2:] - self.levels[:, :-2], self.levels[2:] - self.levels[:-2]
        return np.concatenate([across, down], axis=None)

    @cached_property
    def spectrum(self) -> NDArray[np.complex128]:
        grey = self.pattern.sum(axis=2)
        return np.fft.rfft2((grey - grey.mean()) * _TAPER)


def length(values: Floats) -> float:
    return math.sqrt(np.vdot(values, values))


def correlation(one: Sketch, other: Sketch) -> float:
    return float(np.vdot(one.levels, other.levels)) / (one.contrast * other.contrast * one.levels.size + 1)


def difference(one: Sketch, other: Sketch) -> float:
    """From 0 to about 1, for pictures that have nothing in common."""
    return float(np.abs(one.pattern - other.pattern).mean())


def difference_beyond_motion(one: Sketch, other: Sketch) -> float:
    """What is left once the camera's move, and then each block's, are undone. Unrelated pictures leave about 0.6."""
    moves = {(0, 0), camera_move(one, other)}
    return min(_left_after(one.pattern, other.pattern, *move) for move in moves)


def camera_move(one: Sketch, other: Sketch) -> tuple[int, int]:
    """Down and right, by phase correlation."""
    cross = other.spectrum * one.spectrum.conj()
    match = np.fft.irfft2(cross / (np.abs(cross) + 1e-6), (_HEIGHT, _WIDTH))
    down, right = divmod(int(match.argmax()), _WIDTH)
    if match[down, right] < _SURE_MOVE:
        return 0, 0
    return (down + _HEIGHT // 2) % _HEIGHT - _HEIGHT // 2, (right + _WIDTH // 2) % _WIDTH - _WIDTH // 2


def _left_after(one: Floats, other: Floats, down: int, right: int) -> float:
    """Only the part that both show is compared."""
    height, width = (_HEIGHT - abs(down)) // _BLOCK * _BLOCK, (_WIDTH - abs(right)) // _BLOCK * _BLOCK
    top, left = max(0, down), max(0, right)
    after = other[top : top + height, left : left + width].reshape(height, -1)
    padded = np.pad(one, ((_SEARCH, _SEARCH), (_SEARCH, _SEARCH), (0, 0)), "edge")
    around = padded[top - down :, left - right :][: height + 2 * _SEARCH, : width + 2 * _SEARCH]
    shifted = sliding_window_view(around.reshape(len(around), -1), after.shape)[:, ::3]
    rows = np.abs(shifted - after).reshape(-1, height // _BLOCK, _BLOCK, after.shape[1]).sum(axis=2)
    blocks = rows.reshape(len(rows), -1, 3 * _BLOCK).sum(axis=2)
    return float(blocks.min(axis=0).sum()) / after.size
