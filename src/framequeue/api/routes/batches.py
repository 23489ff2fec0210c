"""/v1/batches"""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from framequeue.api.routes.jobs import IdempotencyKey
from framequeue.api.service import Served, Service
from framequeue.inputs.network_guard import check_webhook
from framequeue.schema.batch import Action, Batch, BatchRequest
from framequeue.schema.errors import JobError
from framequeue.state import batches
from framequeue.state.batches import BatchRecord
from framequeue.tasks.batches import submit_batch

SETTLING_SECONDS, POLL_SECONDS = 30, 0.05

router = APIRouter(prefix="/v1/batches", tags=["batches"])


class BatchPage(BaseModel):
    batches: list[Batch]
    next: str | None = Field(description="Pass it as `after` for the next page.")


def _view(record: BatchRecord) -> Batch:
    batch = record.batch
    if batch.status == "running" and not record.claimed:
        batch.waiting = "no dispatcher has it yet; `framequeue serve` or `framequeue dispatcher` runs one"
    if batch.status == "paused" and batch.finish_by:
        batch.at_risk = True
    batch.saving = batch.status != "running" and record.active and record.claimed
    return batch


async def _record(service: Service, id: str) -> BatchRecord:
    record = await service.run(batches.get(id))
    if record and record.plan.key == service.key.name:
        return record
    raise JobError("not_found", f"there is no batch {id!r}")


@router.post("", status_code=202)
async def create_batch(
    request: BatchRequest, response: Response, service: Served, idempotency_key: IdempotencyKey = None
) -> Batch:
    """The same request as that of a paused or interrupted batch gives that batch, running."""
    if request.webhook:
        check_webhook(request.webhook, service.settings.allow_networks)
    arguments = (service.queue, service.router, service.key, request, idempotency_key)
    cache = service.settings.cache
    id = await service.in_own_thread(request.out, submit_batch, *arguments, owner=service.is_owner, cache=cache)
    response.headers["Location"] = f"/v1/batches/{id}"
    return _view(await _record(service, id))


@router.get("")
async def list_batches(service: Served, limit: Annotated[int, Query(ge=1, le=200)] = 20, after: str = "") -> BatchPage:
    """Newest first."""
    found = [_view(record) for record in await service.run(batches.page(service.key.name, after, limit + 1))]
    return BatchPage(batches=found[:limit], next=found[limit - 1].id if len(found) > limit else None)


@router.get("/{id}")
async def get_batch(id: str, service: Served) -> Batch:
    return _view(await _record(service, id))


@router.post("/{id}/{action}")
async def steer_batch(id: str, action: Action, service: Served, idempotency_key: IdempotencyKey = None) -> Batch:
    """`retry` runs an ended batch again, for what has no rows. `pause` and `cancel` wait for the output to be saved."""
    before = (await _record(service, id)).batch
    is_new = not await service.run(batches.has_steered(id, action, idempotency_key))
    if is_new and action == "retry" and before.status != "running" and not before.finished_at:
        raise JobError("wrong_state", f"{id} has not ended; resuming it also tries its failures again")
    if is_new and action == "resume" and before.status not in ("running", "paused"):
        raise JobError("wrong_state", f"{id} has ended as {before.status}; retry it instead")
    await service.run(batches.steer(id, action, idempotency_key))
    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        record = await _record(service, id)
        settling = record.active and record.batch.status != "running" and (record.claimed or action == "cancel")
        if not settling or time.monotonic() > deadline or service.waiters.closing:
            return _view(record)
        await asyncio.sleep(POLL_SECONDS)
