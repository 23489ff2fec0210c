"""What workers say about themselves, and what clients see of a model."""

from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

Hardware = Literal["cpu", "cuda", "neuron"]
WorkerState = Literal["ready", "loading", "stalled", "stopping", "failed"]  # The most useful first.


def hardware_of(device: str) -> str:
    return device.partition(":")[0]


def queue_of(model: str, hardware: str | None) -> str:
    """Every worker of a model serves the queue of the model's name, and also that of its own hardware."""
    return f"{model}@{hardware}" if hardware else model


class WorkerInfo(BaseModel):
    id: str
    model: str
    device: str
    revision: str | None = None
    weights: str = Field("", description="A digest of its weights, once loaded. A model's workers all have the same.")
    state: WorkerState = "loading"
    detail: str = Field("starting", description="The step of loading that it is at, or why it stalled or failed.")
    facts: dict[str, Any] = Field({}, description="What the loaded model reports: sizes, number types.")
    running: int = Field(0, description="Jobs in hand.")
    rate: float = Field(0, description="Jobs that it ended a second, over the last 10 s.")
    busy: float = Field(0, description="The share of the last 10 s that its model was at work.")
    capacity: float | None = Field(None, description="Jobs that it ends a second while it has any.")
    jobs: int = Field(0, description="Jobs that it has ended. This and what follows are totals since it started.")
    items: dict[str, int] = Field({}, description="Inputs processed, by kind.")
    batches: int = Field(0, description="Steps of the model.")
    batch_sizes: dict[int, int] = Field({}, description="Its steps, by their places rounded up to a power of two.")
    places: int = Field(0, description="The sum of its steps' sizes.")
    model_seconds: float = 0
    stages: dict[str, float] = Field({}, description="Seconds that its jobs spent in queue, fetch, decode and model.")

    def serves(self, model: str, hardware: str | None = None) -> bool:
        return self.model == model and hardware in (None, hardware_of(self.device))


class QueueInfo(BaseModel):
    model: str
    hardware: Hardware | None = Field(description="Null for the queue that all of the model's workers serve.")
    queued: int
    age: float = Field(description="Seconds since its oldest job was submitted.")
    live_age: float = Field(description="The same for its live jobs.")


class ModelInfo(BaseModel):
    name: str
    tasks: list[str]
    default_for: list[str]
    source: str | None
    revision: str | None
    precision: str
    queued: int = 0
    queues: list[QueueInfo] = Field([], description="Those that have had a job.")
    workers: list[WorkerInfo] = []


def why_waiting(model: str, workers: list[WorkerInfo], hardware: str | None = None) -> str | None:
    """None if a worker that could take the job is ready."""
    workers = [worker for worker in workers if worker.serves(model, hardware)]
    if not workers and hardware:
        command = f"framequeue worker --model {model} --device {hardware}"
        return f"no worker is running {model} on {hardware}; `{command}` starts one"
    if not workers:
        return f"no worker is running {model}; `framequeue serve` or `framequeue worker --model {model}` starts one"
    best = min(workers, key=lambda worker: get_args(WorkerState).index(worker.state))
    return {
        "ready": None,
        "loading": f"{model} is loading: {best.detail}",
        "stalled": f"its worker has stalled: {best.detail}",
        "stopping": f"the last worker of {model} is stopping",
        "failed": f"its worker failed: {best.detail}",
    }[best.state]
