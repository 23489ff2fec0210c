"""Webhook deliveries, and the secrets that sign them."""

import base64
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel

from framequeue.schema.addresses import without_secrets, without_secrets_in
from framequeue.schema.webhooks import Delivery, DeliveryPage, DeliveryStatus, Try
from framequeue.state.connection import State
from framequeue.state.encoding import as_datetime, check_format, microseconds, new_token
from framequeue.state.jobs import JobRecord
from framequeue.state.script import Operation, as_is, each, optional

# The last two are tried again: one had another status than 2xx, and the other no answer at all.
TryOutcome = Literal["delivered", "hopeless", "rejected", "unanswered"]


class DueDelivery(BaseModel):
    """A delivery that a dispatcher has taken."""

    id: str
    v: int
    key: str
    url: str
    type: str
    subject: str  # The id of its job or batch.
    created: float
    receiver: str
    token: str
    failures: int
    batch: str | None = None  # A snapshot, for `batches.read_snapshot`.
    job: JobRecord | None = None  # If it is a job's, and that is still in Redis.
    secrets: list[str]


class Tried(NamedTuple):
    due: DueDelivery
    outcome: TryOutcome
    entry: Try
    delay: float = 0  # Before its next try.
    retry_after: float = 0  # The least that the receiver wants that to be.
    rest: float = 0  # Before any try to that receiver.


class SenderRoom(NamedTuple):
    """How many more requests a sender may open."""

    room: int
    open_by_key: dict[str, int]
    room_by_receiver: dict[str, int]
    first_room: int  # For any other receiver.


class Backlog(NamedTuple):
    waiting: int
    lag_seconds: float
    tries: dict[str, int]


def _shown_try(stored: str, url: str) -> Try:
    """A client's error may quote the address, and a receiver's answer its query alone."""
    entry = Try.model_validate_json(stored)
    query, shown_query = (address.partition("?")[2] for address in (url, without_secrets(url)))
    entry.reply = without_secrets_in(entry.reply.replace(query, shown_query))
    entry.error = entry.error and without_secrets_in(entry.error)
    return entry


def _read(fields: dict[str, Any]) -> Delivery:
    check_format(fields["id"], int(fields["v"]))
    numbers = sorted(int(name.removeprefix("try:")) for name in fields if name.startswith("try:"))
    return Delivery(
        **{name: fields[name] for name in ("id", "type", "subject", "status")},
        url=without_secrets(fields["url"]),
        created_at=as_datetime(float(fields["created"])),
        next_try_at=as_datetime(fields["next_try"]) if "next_try" in fields else None,
        try_count=fields.get("tries", 0),
        tries=[_shown_try(fields[f"try:{number}"], fields["url"]) for number in numbers],
    )


def exchange(
    sender: str, token: str, tried: Sequence[Tried], room: SenderRoom, lease: float, patience: float
) -> Operation[list[DueDelivery]]:
    """Notes tries and takes deliveries, in one write. After an error, call it again with the same token."""
    tries = [
        {"id": x.due.id, "token": x.due.token, "outcome": x.outcome, "entry": x.entry.model_dump_json()}
        | {"delay": microseconds(x.delay), "retry_after": microseconds(x.retry_after), "rest": microseconds(x.rest)}
        for x in tried
    ]
    arguments = room._asdict() | {"sender": sender, "token": token, "tries": tries}
    arguments |= {"lease": microseconds(lease), "patience": microseconds(patience)}
    return Operation("webhooks.exchange_deliveries", each(DueDelivery.model_validate), **arguments)


def get(key: str, id: str) -> Operation[Delivery | None]:
    return Operation("webhooks.get_delivery", optional(_read), key=key, id=id)


def page(key: str, status: DeliveryStatus | None, after: str, limit: int) -> Operation[DeliveryPage]:
    """Newest first."""

    def read(reply: dict[str, Any]) -> DeliveryPage:
        return DeliveryPage(deliveries=[*map(_read, reply["records"])], next=reply.get("next"))

    statuses = [status] if status else get_args(DeliveryStatus)
    return Operation("webhooks.list_deliveries", read, key=key, statuses=statuses, after=after, limit=limit)


def replay(key: str, id: str) -> Operation[None]:
    return Operation("webhooks.replay_delivery", as_is, call=new_token(), key=key, id=id)


async def replay_failures(state: State, key: str, since: datetime) -> int:
    """Also those that are still being retried. Returns how many."""
    total, began = 0, None
    for status in ("pending", "failed"):
        after = None
        while after != "":
            arguments: dict[str, Any] = {
                "call": new_token(),
                "key": key,
                "status": status,
                "after": after or "",
                "began": began,
            }
            arguments["since"] = microseconds(since.timestamp())
            reply: dict[str, Any] = await state.run_async(Operation("webhooks.replay_failures", dict, **arguments))
            total, after, began = total + reply["count"], reply["next"], reply["began"]
    return total


def signing_secrets(key: str, *, rotate_after: float | None = None) -> Operation[list[str]]:
    """Newest first. The first is made when it is first asked for."""
    fresh = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    overlap = None if rotate_after is None else microseconds(rotate_after)
    return Operation("webhooks.signing_secrets", list, key=key, fresh=fresh, overlap=overlap)


def backlog() -> Operation[Backlog]:
    def read(reply: dict[str, Any]) -> Backlog:
        counts = reply.get("counts", {})
        tries = {outcome: int(counts.get(outcome, 0)) for outcome in get_args(TryOutcome)}
        return Backlog(int(counts.get("pending", 0)), reply["lag_seconds"], tries)

    return Operation("webhooks.delivery_backlog", read)
