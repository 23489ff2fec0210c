"""Which frames a job takes of a video, and what it reports about each of its inputs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

Kind = Literal["image", "video", "text"]
Sampling = Literal["auto", "exact", "keyframes"]


class MediaInfo(BaseModel):
    """Sizes are upright display sizes; times are seconds from the first frame shown."""

    kind: Kind
    width: int | None = None
    height: int | None = None
    duration: float | None = None
    frame_times: list[float] | None = Field(None, description="When each sampled frame appears.")


@dataclass(frozen=True)
class FrameChoice:
    """The parameters, of those that every task has, that choose a video's frames."""

    frames: int
    fps: float | None = None
    start: float = 0
    end: float | None = None
    sampling: Sampling = "auto"
    segments: Literal["shots"] | None = None
    segment_seconds: float | None = None

    @property
    def is_segmented(self) -> bool:
        return bool(self.segments or self.segment_seconds)


class Segment(NamedTuple):
    start: float
    end: float
    frame_times: list[float]
