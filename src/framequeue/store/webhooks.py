"""The webhook deliveries in Redis. `webhooks.lua` holds the key layout and every transition."""

import base64
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from framequeue.jobs.job import new_id
from framequeue.jobs.webhooks import Delivery, DeliveryPage, DeliveryStatus, Try
from framequeue.jobs.wording import without_secrets, without_secrets_in
from framequeue.store.records import Record, Records, as_record, check_format, key_of, microseconds, moment, names

# The last two are tried again: one had another status than 2xx, and the other no answer at all.
TryOutcome = Literal["delivered", "hopeless", "rejected", "unanswered"]


class Due(NamedTuple):
    """A delivery that a dispatcher has taken."""

    id: str
    record: Record
    job: Record | None  # If it is a job's, and that is still in Redis.
    secrets: list[str]

    @property
    def receiver(self) -> bytes:
        return self.record["receiver"]


class Tried(NamedTuple):
    due: Due
    outcome: TryOutcome
    entry: Try
    delay: float = 0  # Before its next try.
    asked: float = 0  # The least that the receiver wants that to be.
    rest: float = 0  # Before any try to that receiver.


class Backlog(NamedTuple):
    waiting: int
    lag_seconds: float
    tries: dict[str, int]


def _shown_try(stored: bytes, url: str) -> Try:
    """A client's error may quote the address, and a receiver's answer its query alone."""
    entry = Try.model_validate_json(stored)
    query, shown_query = (address.partition("?")[2] for address in (url, without_secrets(url)))
    entry.reply = without_secrets_in(entry.reply.replace(query, shown_query))
    entry.error = entry.error and without_secrets_in(entry.error)
    return entry


def _delivery(id: str, record: Record, next_try: int | None) -> Delivery:
    check_format(id, record["v"])
    numbers = sorted(int(name.removeprefix("try:")) for name in record if name.startswith("try:"))
    url = record["url"].decode()
    return Delivery(
        id=id,
        **{name: record[name].decode() for name in ("type", "subject", "status")},
        url=without_secrets(url),
        created_at=moment(record["created"]),
        next_try_at=moment(next_try) if next_try else None,
        try_count=int(record.get("tries", 0)),
        tries=[_shown_try(record[f"try:{number}"], url) for number in numbers],
    )


class Webhooks:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._sender, self._token = secrets.token_hex(8), secrets.token_hex(8)

    def exchange(
        self,
        tried: Sequence[Tried],
        room: int,
        open_by_key: Mapping[str, int],
        rooms: Mapping[bytes, int],
        first_room: int,
        lease: float,
        patience: float,
    ) -> list[Due]:
        """Notes tries and takes deliveries in one write. `rooms` is by receiver; any other has `first_room`.

        For one thread. The call after one that has failed gives what that took, if it ran.
        """
        arguments: list[object] = [self._sender, self._token, microseconds(lease), microseconds(patience)]
        arguments += (room, first_room, len(tried))
        for x in tried:
            arguments += (x.due.id, x.due.record["token"], x.outcome, x.entry.model_dump_json())
            arguments += map(microseconds, (x.delay, x.asked, x.rest))
        for counts in (open_by_key, rooms):
            arguments += (len(counts), *(value for pair in counts.items() for value in pair))
        taken = self._records.run("exchange_deliveries", *arguments)
        self._token = secrets.token_hex(8)
        return [Due(id.decode(), as_record(x) or {}, as_record(job), names(keys)) for id, x, job, keys in taken]

    def get(self, key: str, *ids: str) -> list[Delivery]:
        """Those that exist, and are this key's."""
        found = (
            (id, as_record(x), at) for id, (x, at) in zip(ids, self._records.run("get_deliveries", *ids), strict=True)
        )
        return [_delivery(id, record, at) for id, record, at in found if record and key_of(record) == key]

    def page(self, key: str, status: DeliveryStatus | None, after: str, limit: int) -> DeliveryPage:
        """Newest first."""
        with self._records.redis.pipeline() as together:
            for one in [status] if status else get_args(DeliveryStatus):
                together.zrevrangebylex(
                    f"fq:key:{key}:deliveries:{one}", f"({after}" if after else "+", "-", 0, limit + 1
                )
            ids = sorted((id.decode() for some in together.execute() for id in some), reverse=True)
        return DeliveryPage(deliveries=self.get(key, *ids[:limit]), next=ids[limit - 1] if ids[limit:] else None)

    def replay(self, key: str, id: str) -> None:
        self._records.run("replay_delivery", new_id(), key, id)

    def replay_failures(self, key: str, since: datetime) -> int:
        """Also those that are still being retried. Gives how many."""
        total, began = 0, ""
        for status in ("pending", "failed"):
            after = None
            while after != b"":
                arguments = (key, status, microseconds(since.timestamp()), began, after or "")
                count, after, began = self._records.run("replay_failures", new_id(), *arguments)
                total += count
        return total

    def secrets(self, key: str, *, rotate_after: float | None = None) -> list[str]:
        """Newest first. The first is made when it is first asked for."""
        fresh = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        overlap = "" if rotate_after is None else microseconds(rotate_after)
        return names(self._records.run("signing_secrets", key, fresh, overlap))

    def backlog(self) -> Backlog:
        fields, lag = self._records.run("delivery_backlog")
        counts = as_record(fields) or {}
        tries = {outcome: int(counts.get(outcome, 0)) for outcome in get_args(TryOutcome)}
        return Backlog(int(counts.get("pending", 0)), lag / 1e6, tries)
