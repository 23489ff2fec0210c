"""What a job reports about each of its inputs."""

from typing import Literal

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
