"""What a client gets back."""

import secrets
import time
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from framequeue.schema.media import MediaInfo
from framequeue.schema.request import Priority

Status = Literal["queued", "running", "succeeded", "failed", "canceled", "expired"]
UNFINISHED = ("queued", "running")


def new_id() -> str:
    """Unguessable, and sorted by age, so that one index serves both listing and paging."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def made_at(id: str) -> float:
    """When an id was made, as a Unix time."""
    return int(id[-32:-18], 16) / 1e6


class Failure(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # A plug-in's code may have been stored as a number.

    code: str
    message: str


class JobSummary(BaseModel):
    id: str
    task: str
    model: str
    status: Status
    priority: Priority
    waiting: str | None = Field(description="Why a queued job has not started.")
    error: Failure | None
    metadata: dict[str, Any]
    attempts: int
    timings: dict[str, float] = Field(description="Seconds by stage: queue, fetch, decode, model, total.")
    created_at: datetime
    finished_at: datetime | None


class Job(JobSummary):
    result: dict[str, Any] | None
    media: list[MediaInfo]
