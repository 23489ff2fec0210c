"""The workers and the queues."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Json

from framequeue.schema.batch import Progress
from framequeue.schema.workers import QueueInfo, WorkerInfo, hardware_of, queue_of
from framequeue.state.script import Operation


class Standing(NamedTuple):
    weights: str  # Those that may serve the worker's model.
    backlog: int  # Of the queues that the worker serves.


class Overview(BaseModel):
    in_progress: int  # Jobs that are running, or backing off.
    queues: list[QueueInfo]
    workers: list[Json[WorkerInfo]]
    batches: int  # That need a dispatcher.


class OutcomeCount(BaseModel):
    model: str
    status: str
    code: str  # Of a failure.
    jobs: int


class RunningBatch(BaseModel):
    model: str
    hardware: str | None = None
    progress: Json[Progress]
    untended_seconds: float


class Totals(BaseModel):
    ended: list[OutcomeCount]
    batches: list[RunningBatch]


def announce(worker: WorkerInfo, *, leaving: bool = False) -> Operation[Standing]:
    """The first worker with weights decides which ones serve its model, for as long as any worker has them."""
    weights = "" if leaving or worker.state == "failed" else worker.weights
    queues = {"model": worker.model, "hardware_queue": queue_of(worker.model, hardware_of(worker.device))}
    about = {"worker": worker.id, "info": worker.model_dump_json(), "weights": weights, "leaving": leaving}
    return Operation("fleet.announce", lambda reply: Standing(**reply), **queues, **about)


def overview() -> Operation[Overview]:
    def read(reply: dict[str, Any]) -> Overview:
        return Overview.model_validate(reply | {"queues": [{"hardware": None} | queue for queue in reply["queues"]]})

    return Operation("fleet.overview", read)


def totals() -> Operation[Totals]:
    return Operation("fleet.totals", Totals.model_validate)
