"""What passes between a worker and its children."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from framequeue.jobs.errors import JobError
from framequeue.jobs.media import Kind, MediaInfo
from framequeue.models.interface import ImageIds, InputKind, Params, Resample, Unfinished

MAX_PIXELS_SHOWN = 2**30


def check_pixels_shown(count: int) -> None:
    if count > MAX_PIXELS_SHOWN:
        raise JobError("too_large", f"a job's frames may come to {MAX_PIXELS_SHOWN} pixels; ask for fewer")


class Loaded(NamedTuple):
    size: tuple[int, int]
    keeps_shape: bool
    resample: Resample
    facts: dict[str, Any]
    weights: str


@dataclass(frozen=True)
class Order:
    """How to decode one file."""

    size: tuple[int, int]
    keeps_shape: bool
    zoom: int
    resample: Resample
    exact: bool  # Decode at full size, although a smaller one would look the same to the model.
    accepts: tuple[InputKind, ...]
    animate: bool  # An animation is a video, and not its first frame.
    frames: int
    start: float
    end: float | None
    keyframes: bool
    segment_seconds: float | None
    done: frozenset[int]  # The parts that an earlier attempt has finished.


class Segment(NamedTuple):
    start: float
    end: float
    frame_times: list[float]


class Shown(NamedTuple):
    """An input whose frames come next in the piece's shared memory."""

    kind: Kind
    frames: int
    size: tuple[int, int]
    times: list[float] | None = None
    span: tuple[float, float] | None = None


Given = Shown | ImageIds | str


class Decoded(NamedTuple):
    info: MediaInfo
    shown: Shown
    segments: list[Segment]


class Work(NamedTuple):
    """What the model's process makes one `Request` of."""

    task: str
    params: Params
    inputs: list[Given]


Answer = bytes | Unfinished | JobError
