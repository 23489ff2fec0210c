"""What a client submits."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from framequeue.jobs.workers import Hardware

MAX_INPUTS = 256
MAX_FRAMES = 1024

Priority = Literal["live", "bulk"]


class Input(BaseModel):
    """Exactly one of `url`, `text` and `frames`."""

    model_config = ConfigDict(extra="forbid")

    url: str | None = Field(None, description="An s3, http(s), data, file or upload address.")
    text: str | None = None
    frames: Annotated[list[str], Field(min_length=1, max_length=MAX_FRAMES)] | None = Field(
        None, description="A video already cut up: the addresses of its pictures, in order."
    )

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.url is not None) + (self.text is not None) + (self.frames is not None) != 1:
            raise ValueError("give exactly one of url, text and frames")
        return self

    @property
    def urls(self) -> list[str]:
        return [self.url] if self.url is not None else self.frames or []


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str
    model: str | None = Field(None, description="By default, the catalog's model for the task.")
    hardware: Hardware | None = Field(None, description="By default, any of the model's workers may take it.")
    inputs: list[Input] = Field(min_length=1, max_length=MAX_INPUTS)
    params: dict[str, JsonValue] = {}
    priority: Priority = "live"
    ttl: float | None = Field(None, gt=0, le=1e9, description="The longest wait in the queue, in seconds.")
    metadata: dict[str, JsonValue] = Field({}, description="Yours; it comes back with the job.")
