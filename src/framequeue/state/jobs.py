"""Job records: submitting, finding, listing and cancelling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Json

from framequeue.schema.errors import JobError
from framequeue.schema.job import UNFINISHED, Failure, Status
from framequeue.schema.keys import OPERATOR
from framequeue.schema.request import Priority
from framequeue.state.encoding import FORMAT, check_format
from framequeue.state.errors import key_reused, too_many_bytes
from framequeue.state.script import Operation, optional

NO_OUTCOME = b'{"result":null,"media":[]}'
# Ids that share this many digits were made in the same 17 seconds. The archive's index has an entry for each such
# period of a pack, so that a job which ends a day late does not make every look-up in that day read its pack.
PERIOD_DIGITS = 8


class JobRecord(BaseModel):
    """Times are microseconds on Redis's clock. A listing leaves out `spec`, `blobs` and the result."""

    id: str
    v: int = FORMAT
    task: str
    model: str
    queue: str = ""  # MODEL@HARDWARE, if it asks for a kind of hardware.
    status: Status
    priority: Priority
    key: str = OPERATOR
    batch: str | None = None  # The batch that it is an item of.
    spec: str = ""  # The JSON of a `Spec`.
    metadata: str  # JSON, which is passed on unparsed.
    blobs: Json[list[str]] = []  # The files that came with it.
    attempts: int = 0
    token: str | None = None  # Of the claim that is running it.
    outcome: bytes = NO_OUTCOME  # Its `result` and `media`, as JSON.
    pointer: str | None = None  # The file that has the outcome instead.
    error: Json[Failure] | None = None
    setback: Json[Failure] | None = None  # The fault after which it is backing off.
    timings: Json[dict[str, float]] = {}
    service_url: str = ""
    created: float
    started: float | None = None
    finished: float | None = None
    deleted: bool = False  # It is hidden, and stays only until its webhook is sent or its files are gone.

    @property
    def is_unfinished(self) -> bool:
        return self.status in UNFINISHED

    def owns_file(self, file: str) -> bool:
        """Whether the file came in the job's request, or is part of its result."""
        return file in self.blobs or bool(self.pointer and file.startswith(self.pointer.removesuffix("json")))


class NewJob(NamedTuple):
    id: str
    task: str
    queue: str  # MODEL or MODEL@HARDWARE.
    priority: Priority
    cost: int
    ttl_microseconds: int
    spec: bytes
    metadata: bytes
    blobs: bytes  # As JSON, the keys of the files that go when the job does.
    idempotency_key: str
    digest: str  # Of the request, if it has an idempotency key.
    key: str = OPERATOR
    max_queued: int = 2**53
    webhook: str = ""
    service_url: str = ""  # Where its webhook's receiver can fetch a large result.
    stored_bytes: int = 0  # Of the files in `blobs`.
    max_stored_bytes: int = 2**53
    origin: str = ""  # The kind of location that its files come from.


class Accepted(NamedTuple):
    id: str  # The job's own, or that of the first job with its idempotency key.
    record: JobRecord | None  # If it is new.


class Lookup(NamedTuple):
    record: JobRecord | None
    packs: list[str]  # If Redis does not have the job, the packs that may.


class JobRecordPage(BaseModel):
    records: list[JobRecord]
    next: str  # Pass it as `after`. It is "" at the end; a page may be short and not the last.
    has_packs: bool  # Whether the key has older jobs in the archive.


def as_job_error(failure: Failure | None) -> JobError:
    """From the `error` of a job that has ended without succeeding."""
    return JobError(failure.code, failure.message) if failure else JobError("canceled", "the job was canceled")


def period_end(id: str) -> str:
    """A text that sorts after every id that was made in the same period as this one."""
    return f"{id[:PERIOD_DIGITS]}~"


def _answer(job: NewJob, reply: dict[str, Any]) -> Accepted | JobError:
    match reply:
        case {"refusal": "key_reused"}:
            return key_reused()
        case {"refusal": "too_many_bytes"}:
            return too_many_bytes(job.max_stored_bytes)
        case {"refusal": code}:
            limit = f"this key may have {job.max_queued} unfinished jobs (max_queued)"
            return JobError(code, f"{limit}; wait for some to end")
        case {"created": created}:
            shown = {"task": job.task, "queue": job.queue, "priority": job.priority, "metadata": job.metadata}
            model = job.queue.partition("@")[0]
            return Accepted(job.id, JobRecord(id=job.id, model=model, status="queued", created=created, **shown))
    return Accepted(reply["id"], None)


def submit(jobs: Sequence[NewJob]) -> Operation[tuple[list[Accepted | JobError], list[str]]]:
    """Returns an answer for each job, and the queues that need a wake-up."""

    def read(reply: dict[str, Any]) -> tuple[list[Accepted | JobError], list[str]]:
        return [_answer(*pair) for pair in zip(jobs, reply["answers"], strict=True)], reply["asleep"]

    return Operation("jobs.submit_jobs", read, jobs=[job._asdict() for job in jobs])


def get(id: str) -> Operation[JobRecord | None]:
    """Any record that Redis has: of any key, of a batch, or deleted."""
    return Operation("jobs.get_job", optional(JobRecord.model_validate), id=id)


def find(key: str, id: str) -> Operation[Lookup]:
    """One of a key's own jobs."""

    def read(reply: dict[str, Any]) -> Lookup:
        record = optional(JobRecord.model_validate)(reply.get("record"))
        if record is None or record.key != key or record.batch:
            return Lookup(None, reply["packs"])
        check_format(f"the job {id}", record.v)
        return Lookup(record, [])

    return Operation("jobs.find_job", read, key=key, id=id, period_end=period_end(id))


def cancel(id: str) -> Operation[JobRecord | None]:
    """A job that has ended stays as it is."""
    return Operation("jobs.cancel_job", optional(JobRecord.model_validate), id=id)


def page(key: str, after: str, limit: int, filters: dict[str, str]) -> Operation[JobRecordPage]:
    """Newest first. `filters` has the values that some fields must have."""
    return Operation("jobs.list_jobs", JobRecordPage.model_validate, key=key, after=after, limit=limit, filters=filters)
