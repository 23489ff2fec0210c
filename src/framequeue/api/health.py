"""The state of the service: models, health checks and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from framequeue.api.service import Served
from framequeue.jobs.errors import PassingError
from framequeue.jobs.workers import ModelInfo
from framequeue.store.records import Overview

router = APIRouter(tags=["service"])


class Models(BaseModel):
    models: list[ModelInfo]


class Health(BaseModel):
    status: str = "ok"


@router.get("/v1/models")
def list_models(service: Served) -> Models:
    overview = service.queue.records.overview()
    models = service.router.models()
    for model in models:
        model.queued = overview.backlogs.get(model.name, 0)
        model.workers = [worker for worker in overview.workers if worker.model == model.name]
    return Models(models=models)


@router.get("/healthz")
async def alive() -> Health:
    return Health()


@router.get("/readyz")
def ready(service: Served) -> Health:
    """200 once Redis answers, and each model that was named at start has a worker that is ready."""
    loaded = {worker.model for worker in service.queue.records.overview().workers if worker.state == "ready"}
    if missing := [name for name in service.named_models if name not in loaded]:
        raise PassingError("not_ready", f"not loaded yet: {', '.join(missing)}")
    return Health()


class _Metrics(Collector):
    def __init__(self, overview: Overview) -> None:
        self._overview = overview

    def collect(self) -> list[Metric]:
        by = ["model", "worker"]
        queued = GaugeMetricFamily("framequeue_queued_jobs", "Jobs that wait for a worker", labels=["model"])
        items = CounterMetricFamily("framequeue_items", "Inputs processed", labels=[*by, "modality"])
        batches = CounterMetricFamily("framequeue_batches", "Batches run", labels=by)
        seconds = CounterMetricFamily("framequeue_inference_seconds", "Time in the model", labels=by)
        for model, count in self._overview.backlogs.items():
            queued.add_metric([model], count)
        for worker in self._overview.workers:
            batches.add_metric([worker.model, worker.id], worker.batches)
            seconds.add_metric([worker.model, worker.id], worker.model_seconds)
            for kind, count in worker.items.items():
                items.add_metric([worker.model, worker.id, kind], count)
        return [queued, items, batches, seconds]


@router.get("/metrics", response_class=Response)
def metrics(service: Served) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(_Metrics(service.queue.records.overview())), media_type=CONTENT_TYPE_LATEST)
