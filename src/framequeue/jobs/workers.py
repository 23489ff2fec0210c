"""What workers say about themselves, and what clients see of a model."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class WorkerInfo(BaseModel):
    id: str
    model: str
    device: str
    state: Literal["loading", "ready", "failed"] = "loading"
    detail: str = Field("starting", description="The step of loading that it is at, or why it failed.")
    facts: dict[str, Any] = Field({}, description="What the loaded model reports: sizes, number types.")
    items: dict[str, int] = Field({}, description="Inputs processed, by kind.")
    batches: int = 0
    model_seconds: float = 0


class ModelInfo(BaseModel):
    name: str
    tasks: list[str]
    default_for: list[str]
    source: str | None
    revision: str | None
    precision: str
    queued: int = 0
    workers: list[WorkerInfo] = []


def why_waiting(model: str, workers: list[WorkerInfo]) -> str | None:
    """None if one of the model's workers is ready."""
    workers = [worker for worker in workers if worker.model == model]
    if not workers:
        return f"no worker is running {model}; `framequeue serve` or `framequeue worker --model {model}` starts one"
    best = min(workers, key=lambda worker: ("ready", "loading", "failed").index(worker.state))
    if best.state == "ready":
        return None
    return f"{model} is loading: {best.detail}" if best.state == "loading" else f"its worker failed: {best.detail}"
