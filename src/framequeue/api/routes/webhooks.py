"""/v1/webhooks"""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, BaseModel, Field

from framequeue.api.service import Served
from framequeue.schema.errors import JobError
from framequeue.schema.webhooks import Delivery, DeliveryPage, DeliveryStatus
from framequeue.settings import DAY
from framequeue.state import webhooks

router = APIRouter(prefix="/v1/webhooks", tags=["webhooks"])

Overlap = Annotated[float, Query(ge=0, le=30 * DAY, description="How long the old secret signs beside the new one.")]


class Secret(BaseModel):
    secret: str


class Replayed(BaseModel):
    replayed: int = Field(description="How many deliveries are due again.")


@router.get("/secret")
async def get_secret(service: Served) -> Secret:
    """What this key's deliveries are signed with."""
    return Secret(secret=(await service.run(webhooks.signing_secrets(service.key.name)))[0])


@router.post("/secret/rotate")
async def rotate_secret(service: Served, overlap_seconds: Overlap = DAY) -> Secret:
    secrets = await service.run(webhooks.signing_secrets(service.key.name, rotate_after=overlap_seconds))
    return Secret(secret=secrets[0])


@router.get("/deliveries")
async def list_deliveries(
    service: Served,
    status: DeliveryStatus | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    after: str = "",
) -> DeliveryPage:
    """Newest first."""
    return await service.run(webhooks.page(service.key.name, status, after, limit))


@router.post("/deliveries/replay", status_code=202)
async def replay_failed_deliveries(service: Served, since: AwareDatetime) -> Replayed:
    """Sends again, now, each delivery that has failed a try since that time and is not yet delivered."""
    return Replayed(replayed=await webhooks.replay_failures(service.queue.state, service.key.name, since))


@router.get("/deliveries/{id}")
async def get_delivery(id: str, service: Served) -> Delivery:
    if found := await service.run(webhooks.get(service.key.name, id)):
        return found
    raise JobError("not_found", f"there is no delivery {id!r}")


@router.post("/deliveries/{id}/replay", status_code=202)
async def replay_delivery(id: str, service: Served) -> Delivery:
    """Sends it again now, under the same id, whatever its status. Its days of retries start anew."""
    await service.run(webhooks.replay(service.key.name, id))
    return await get_delivery(id, service)
