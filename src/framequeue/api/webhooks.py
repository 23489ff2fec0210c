"""/v1/webhooks"""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, BaseModel, Field

from framequeue.api.service import Served
from framequeue.jobs.errors import JobError
from framequeue.jobs.webhooks import Delivery, DeliveryPage, DeliveryStatus
from framequeue.settings import DAY

router = APIRouter(prefix="/v1/webhooks", tags=["webhooks"])

Overlap = Annotated[float, Query(ge=0, le=30 * DAY, description="How long the old secret signs beside the new one.")]


class Secret(BaseModel):
    secret: str


class Replayed(BaseModel):
    replayed: int = Field(description="How many deliveries are due again.")


@router.get("/secret")
def get_secret(service: Served) -> Secret:
    """What this key's deliveries are signed with."""
    return Secret(secret=service.queue.webhooks.secrets(service.key.name)[0])


@router.post("/secret/rotate")
def rotate_secret(service: Served, overlap_seconds: Overlap = DAY) -> Secret:
    return Secret(secret=service.queue.webhooks.secrets(service.key.name, rotate_after=overlap_seconds)[0])


@router.get("/deliveries")
def list_deliveries(
    service: Served,
    status: DeliveryStatus | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    after: str = "",
) -> DeliveryPage:
    """Newest first."""
    return service.queue.webhooks.page(service.key.name, status, after, limit)


@router.post("/deliveries/replay", status_code=202)
def replay_failed_deliveries(service: Served, since: AwareDatetime) -> Replayed:
    """Sends again, now, each delivery that has failed a try since that time and is not yet delivered."""
    return Replayed(replayed=service.queue.webhooks.replay_failures(service.key.name, since))


@router.get("/deliveries/{id}")
def get_delivery(id: str, service: Served) -> Delivery:
    if found := service.queue.webhooks.get(service.key.name, id):
        return found[0]
    raise JobError("not_found", f"there is no delivery {id!r}")


@router.post("/deliveries/{id}/replay", status_code=202)
def replay_delivery(id: str, service: Served) -> Delivery:
    """Sends it again now, under the same id, whatever its status. Its days of retries start anew."""
    service.queue.webhooks.replay(service.key.name, id)
    return get_delivery(id, service)
