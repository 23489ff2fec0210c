"""What a client submits."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, model_validator

from framequeue.schema.webhooks import WebhookUrl
from framequeue.schema.workers import Hardware

MAX_INPUTS = 256
MAX_FRAMES = 1024
MAX_FPS = 1000
MAX_IMAGE_IDS = 4096

Priority = Literal["live", "bulk"]


class Input(BaseModel):
    """Exactly one of `url`, `text`, `frames` and `image_ids`."""

    model_config = ConfigDict(extra="forbid")

    url: str | None = Field(None, description="An s3, http(s), data, file or upload address.")
    text: str | None = None
    frames: Annotated[list[str], Field(min_length=1, max_length=MAX_FRAMES)] | None = Field(
        None, description="A video already cut up: the addresses of its pictures, in order."
    )
    image_ids: Annotated[list[StrictInt], Field(min_length=1, max_length=MAX_IMAGE_IDS)] | None = Field(
        None, description="A picture as its ids, from the result of `tokenize` or `generate`."
    )

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.url, self.text, self.frames, self.image_ids)) != 1:
            raise ValueError("give exactly one of url, text, frames and image_ids")
        return self

    @property
    def urls(self) -> list[str]:
        return [self.url] if self.url is not None else self.frames or []


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str
    model: str | None = Field(None, description="By default, the catalog's model for the task.")
    hardware: Hardware | None = Field(None, description="By default, any of the model's workers may take it.")
    inputs: list[Input] = Field([], max_length=MAX_INPUTS, description="At least one, unless the task is `generate`.")
    params: dict[str, JsonValue] = {}
    priority: Priority = "live"
    ttl: float | None = Field(None, gt=0, le=1e9, description="The longest wait in the queue, in seconds.")
    webhook: WebhookUrl | None = Field(None, description="Gets a signed POST when the job ends.")
    metadata: dict[str, JsonValue] = Field({}, description="Yours; it comes back with the job.")


class Spec(BaseModel):
    """What a worker needs of a job."""

    inputs: list[Input]
    params: dict[str, JsonValue]
