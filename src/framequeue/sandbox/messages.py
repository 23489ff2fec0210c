"""What a decoder is asked, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple

from framequeue.models.interface import InputKind, Resample
from framequeue.schema.errors import JobError
from framequeue.schema.media import FrameChoice, Kind, MediaInfo, Segment

MAX_PIXELS_SHOWN = 2**30
SCANNING = "finding cuts"  # The step that a decoder reports meanwhile.


def check_pixels_shown(count: int) -> None:
    if count > MAX_PIXELS_SHOWN:
        raise JobError("too_large", f"a job's frames may come to {MAX_PIXELS_SHOWN} pixels; ask for fewer")


@dataclass(frozen=True)
class DecodeOptions:
    """How to decode one file."""

    size: tuple[int, int]
    keeps_shape: bool
    zoom: int
    resample: Resample
    exact: bool  # Decode at full size, although a smaller one would look the same to the model.
    accepts: tuple[InputKind, ...]
    animate: bool  # An animation is a video, and not its first frame.
    choice: FrameChoice
    done: frozenset[int]  # The parts that an earlier attempt has finished,
    cuts: list[float] | None = None  # and the cuts that it has found.


class FrameBlock(NamedTuple):
    """An input whose frames come next in the piece's shared memory."""

    kind: Kind
    frames: int
    size: tuple[int, int]
    times: list[float] | None = None
    span: tuple[float, float] | None = None


class Decoded(NamedTuple):
    info: MediaInfo
    shown: FrameBlock
    segments: list[Segment]
    cuts: list[float] | None = None
    scan_seconds: float = 0  # In finding them.
