"""The state of the service: models, health checks and metrics."""

import logging
import time

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from framequeue.api.metrics import Metrics
from framequeue.api.service import Served
from framequeue.api.thread_pools import in_store_thread
from framequeue.schema.errors import TransientError
from framequeue.schema.workers import ModelInfo
from framequeue.state import fleet, webhooks

log = logging.getLogger(__name__)

SWEEP_PATIENCE_SECONDS = 10

router = APIRouter(tags=["service"])


class Models(BaseModel):
    models: list[ModelInfo]


class Health(BaseModel):
    status: str = "ok"


@router.get("/v1/models")
async def list_models(service: Served) -> Models:
    overview = await service.run(fleet.overview())
    models = service.router.models()
    for model in models:
        model.queues = [queue for queue in overview.queues if queue.model == model.name]
        model.queued = sum(queue.queued for queue in model.queues)
        model.workers = [worker for worker in overview.workers if worker.serves(model.name)]
    return Models(models=models)


@router.get("/healthz")
async def alive() -> Health:
    return Health()


@router.get("/readyz")
async def ready(service: Served) -> Health:
    """200 while Redis and the store answer, sweeps go through, and each model named at start has a ready worker."""
    queue = service.queue
    working = {worker.model for worker in (await service.run(fleet.overview())).workers if worker.state == "ready"}
    if time.monotonic() - queue.swept_at > SWEEP_PATIENCE_SECONDS:
        raise TransientError("not_ready", "the sweep that retries and expires jobs is not getting through to Redis")
    if missing := [name for name in service.named_models if name not in working]:
        raise TransientError("not_ready", f"no worker is ready for: {', '.join(missing)}")
    try:
        await in_store_thread(queue.blobs.check)
    except TransientError as error:  # Its message names the store, and this route is open to all.
        log.warning("not ready: %s; `framequeue doctor` says more", error)
        raise TransientError("not_ready", "the store does not answer") from error
    return Health()


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """In Prometheus's text format. Every API process gives the same figures, for the whole service."""
    readings = (
        await service.run(fleet.overview()),
        await service.run(fleet.totals()),
        await service.run(webhooks.backlog()),
    )
    return Response(generate_latest(Metrics(service.router, *readings)), media_type=CONTENT_TYPE_LATEST)
