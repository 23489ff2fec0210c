"""A batch: one task over every picture and video of a source, with the results in files."""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, JsonValue, computed_field

from framequeue.schema.job import Failure
from framequeue.schema.request import Input
from framequeue.schema.webhooks import WebhookUrl
from framequeue.schema.workers import Hardware

BATCH_PREFIX = "batch_"
# Sent by the owner of a local `serve`'s data folder, who may batch any folder of their own.
OWNER_HEADER = "Framequeue-Owner"

BatchStatus = Literal["running", "paused", "succeeded", "failed", "canceled"]
Action = Literal["pause", "resume", "cancel", "retry"]
Format = Literal["parquet", "jsonl"]


class BatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str = Field(max_length=4096, description="An S3 prefix, a folder, or a list of addresses.")
    task: str
    out: str = Field(max_length=4096, description="An S3 prefix or a folder.")
    model: str | None = Field(None, description="By default, the catalog's model for the task.")
    hardware: Hardware | None = Field(None, description="By default, any of the model's workers may take its inputs.")
    params: dict[str, JsonValue] = {}
    format: Format = "parquet"
    include: list[str] = Field([], max_length=256, description="Take only what matches one of these patterns.")
    exclude: list[str] = Field([], max_length=256)
    column: str | None = Field(None, description="A list's column or field of addresses, by name or number.")
    finish_by: AwareDatetime | None = None
    overwrite: bool = Field(False, description="Delete the output's results, as soon as there are new ones.")
    prune: bool = Field(False, description="Drop the rows of inputs that have gone from the source.")
    force: bool = Field(False, description="Prune even if that drops most of the output.")
    dry_run: bool = Field(False, description="Count the inputs and time a sample. Nothing is written.")
    webhook: WebhookUrl | None = Field(None, description="Gets a signed POST when it is at risk, pauses or ends.")
    metadata: dict[str, JsonValue] = Field({}, description="Yours; it comes back with the batch.")


class Counts(BaseModel):
    """Inputs, not rows."""

    succeeded: int = 0
    failed: int = 0
    reused: int = Field(0, description="Whose content an earlier batch had computed rows for.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        return self.succeeded + self.failed + self.reused


class Tally(BaseModel):
    """What has become of everything in the source."""

    counts: Counts = Field(default_factory=Counts)
    pending: int = Field(0, description="Inputs that have been found, and have no outcome yet.")
    listed: bool = Field(False, description="Whether the listing has reached its end.")
    bytes: int = Field(0, description="The size of the inputs that were not reused.")
    passed_over: dict[str, int] = Field({}, description="What is not an input, by reason.")
    failures: dict[str, int] = Field({}, description="Failed inputs, by code.")
    gone: int = Field(0, description="Inputs that have rows, and are no longer in the source.")
    pruned: int = Field(0, description="For a dry run, those that would be.")
    moved: int = Field(0, description="Inputs that took over the rows of an address that has gone.")
    outdated: int = Field(0, description="Failed inputs that keep the rows of an earlier version.")
    unchecked: int = Field(0, description="Reused inputs whose server would not say whether they have changed.")


class Forecast(BaseModel):
    rate: float | None = Field(None, description="Inputs a second, lately.")
    seconds_left: float | None = Field(None, description="For a dry run, how long the batch would take.")
    expected_finish: datetime | None = None
    workers: int = Field(0, description="The model's workers that are ready.")
    workers_needed: int | None = Field(None, description="How many would make `finish_by`.")
    at_risk: bool = False


class Effort(BaseModel):
    """Where the time has gone."""

    stages: dict[str, float] = Field({}, description="Seconds in list, fetch, decode, model and write.")
    worker_seconds: float = Field(0, description="How long workers were ready for it, summed.")
    step_seconds: float = 1
    history: list[int] = Field([], description="Inputs that ended in each `step_seconds` since it was created.")
    measured_until: float = Field(0, description="When the last of those ended, in seconds since it was created.")


class Progress(Forecast, Tally):
    effort: Effort = Field(default_factory=Effort)
    waiting: str | None = Field(None, description="Why a running batch is not moving.")


class Event(BaseModel):
    type: str = Field(description="`batch.` and then `at_risk`, `resumed`, or a status that it has come to.")
    timestamp: datetime


class Batch(Progress, BatchRequest):
    model_config = ConfigDict(extra="ignore")

    id: str
    model: str
    status: BatchStatus = Field(description="`succeeded`: each input has a row or an error; see `counts.failed`.")
    error: Failure | None = Field(description="Why it has failed, or has paused itself.")
    events: list[Event]
    saving: bool = Field(False, description="It has stopped, and a dispatcher is still writing what was done.")
    created_at: datetime
    finished_at: datetime | None = Field(description="Set once it has ended and its output is whole.")


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    out: str = Field(max_length=4096, description="The output of an `embed` batch.")
    query: Input
    limit: int = Field(10, ge=1, le=1000)


class Match(BaseModel):
    uri: str
    score: float = Field(description="The cosine between the query and this input's best row.")
    start: float | None = Field(description="A video's best segment, or all of it if it has none.")
    end: float | None
