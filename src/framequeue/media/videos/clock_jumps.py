"""A broadcast's clock may jump, and joined captures each have their own. Players go on as if it had not."""

import numpy as np
from numpy.typing import NDArray

Ticks = NDArray[np.int64]


def without_jumps(shown: Ticks, decoded: Ticks, durations: Ticks, keyframes: Ticks, longest_step: float) -> Ticks:
    """When each packet's frame is shown, on a steady clock. All are in the file's order; `keyframes` are indices."""
    steps = np.diff(decoded, prepend=decoded[0])
    if not (jumps := (steps < 0) | (steps > longest_step)).any():
        return shown
    shifts = np.cumsum(np.where(jumps, steps - np.roll(durations, 1), 0))
    # A reordered frame may lie across a jump from its own packet, so it moves with the packet nearest in time.
    steady = shown.copy()
    for run in np.split(np.arange(len(shown)), np.flatnonzero(steps < 0)):
        midpoints = decoded[run[1:]] - steps[run[1:]] // 2
        steady[run] -= shifts[run[np.searchsorted(midpoints, shown[run])]]
    # A jump at a keyframe may start another capture, whose frames wait for more or less time before they are shown.
    captures = np.cumsum(jumps & np.isin(np.arange(len(shown)), keyframes))
    order = np.lexsort((steady, captures))
    gaps = np.diff(steady[order])
    gaps = np.where((np.diff(captures[order]) > 0) | (gaps > longest_step), durations[order[:-1]], gaps)
    steady[order[1:]] = steady[order[0]] + np.cumsum(gaps)
    return steady
