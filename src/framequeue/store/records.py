"""The job records in Redis. `records.lua` and `claims.lua` hold the key layout and every transition."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from framequeue.jobs.errors import JobError, SetupError
from framequeue.jobs.keys import OPERATOR
from framequeue.jobs.workers import queue_of
from framequeue.settings import Settings
from framequeue.store.fitness import unfitness

SOCKET_TIMEOUT = 5
SCRIPT = ("records.lua", "claims.lua", "batches.lua", "fleet.lua", "webhooks.lua", "retention.lua", "dispatch.lua")
# Only these are refused when Redis is full. The rest must go on, or nothing would ever be finished and freed.
ADMISSIONS = ("submit", "create_batch")
FORMAT = 1
IDEMPOTENCY_SECONDS = 86_400
LIVE_PER_BULK = 9
SHARED_CONSTANTS = (
    "local FORMAT, IDEMPOTENCY_SECONDS, LIVE_PER_BULK, OPERATOR = "
    f"{FORMAT}, {IDEMPOTENCY_SECONDS}, {LIVE_PER_BULK}, '{OPERATOR}'\n"
)
QUIET_SECONDS, RECONNECT_SECONDS = 3, 0.25

Record = dict[str, bytes]
Channel = Literal["fq:finished", "fq:deliveries", "fq:batches"]
Ending = Literal[
    "succeeded", "stored", "failed", "retry", "postponed", "suspected", "crashed_decoder", "crashed_model", "released"
]


class NewJob(NamedTuple):
    """In the order in which the script reads them."""

    id: str
    task: str
    model: str  # Or MODEL@HARDWARE.
    priority: str
    cost: int
    ttl_microseconds: int
    spec: bytes
    metadata: bytes
    blobs: bytes  # The keys of the files that go when the job does.
    once: str  # The idempotency key, or "".
    digest: str
    key: str = OPERATOR
    max_queued: int = 2**53
    webhook: str = ""
    service_url: str = ""  # Where its webhook's receiver can fetch a large result.
    stored_bytes: int = 0  # Of the files in `blobs`.
    max_stored_bytes: int = 2**53
    origin: str = ""  # The kind of place that its files come from.

    def as_queued(self, created: int) -> Record:
        """The fields of its new record that a client is shown."""
        texts = {"task": self.task, "model": self.model.partition("@")[0], "queue": self.model}
        texts |= {"status": "queued", "priority": self.priority, "attempts": "0", "created": str(created)}
        return {name: text.encode() for name, text in texts.items()} | {"metadata": self.metadata}


class Claim(NamedTuple):
    id: str
    token: str
    cost: int
    task: str
    spec: bytes
    lane: str  # "live", "bulk", or the id of its batch.
    waited: float = 0  # Seconds since it was submitted.
    line: str = ""  # Where it waited, with the jobs of its lane and key that have the same origin.
    key: str = OPERATOR

    @property
    def live(self) -> bool:
        return self.lane == "live"

    @property
    def in_batch(self) -> bool:
        return self.lane not in ("live", "bulk")


class Claimed(NamedTuple):
    claims: list[Claim]
    room_needed: int  # For the next job; 0 when the queue is empty.
    wake_another: list[str]  # The queues that have jobs left, and no wake-up waiting.


class Passed(NamedTuple):
    """What a claim takes no jobs from."""

    lines: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()


NONE_PASSED = Passed()
_new_token = partial(secrets.token_hex, 8)


@dataclass(frozen=True)
class _Claimer:
    """The next claim of one process on one model. It is sent as it is until it is known to have had jobs."""

    name: str = field(default_factory=_new_token)
    number: int = 1
    token: str = field(default_factory=_new_token)


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    ending: Ending
    body: bytes = b""
    timings: dict[str, float] = field(default_factory=dict)


def failure(error: JobError) -> bytes:
    return orjson.dumps({"code": error.code, "message": error.message.encode(errors="replace").decode()})


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def moment(stamp: bytes | int | float) -> datetime:
    return datetime.fromtimestamp(float(stamp) / 1e6, UTC)


def check_format(what: str, version: bytes | int) -> None:
    if int(version) > FORMAT:
        raise JobError("newer_format", f"{what} was made by a newer framequeue; upgrade this one")


def fault_of(error: bytes | None) -> JobError:
    """From the `error` of a job that has ended without succeeding."""
    return JobError(**orjson.loads(error)) if error else JobError("canceled", "the job was canceled")


def key_reused() -> JobError:
    return JobError("idempotency_key_reused", "this Idempotency-Key was used with a different request")


def too_many_bytes(limit: int) -> JobError:
    advice = "delete some jobs, or wait for old jobs and uploads to go"
    return JobError("too_many_bytes", f"this key may keep {limit} bytes in the store (max_stored_bytes); {advice}")


def key_of(record: Record) -> str:
    return record["key"].decode() if "key" in record else OPERATOR


def for_key(key: str, name: str | None) -> str:
    """Keeps apart the names, such as idempotency keys, of different keys. No header can hold the line break."""
    if not name:
        return ""
    return name if key == OPERATOR else f"{key}\n{name}"


def as_record(reply: list[bytes]) -> Record | None:
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)} or None


def names(reply: list[bytes]) -> list[str]:
    return [name.decode() for name in reply]


class UnfitRedis(SetupError, redis.RedisError):
    """It stops a role at its start. One that is running already treats it as an outage."""


class Records:
    def __init__(self, settings: Settings) -> None:
        self.redis: Any = redis.Redis.from_url(
            settings.redis_url,
            socket_timeout=SOCKET_TIMEOUT,
            socket_connect_timeout=SOCKET_TIMEOUT,
            # One more try covers a connection gone stale; an outage is for the caller to handle.
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        )
        script = SHARED_CONSTANTS.encode() + b"\n".join(Path(__file__).with_name(name).read_bytes() for name in SCRIPT)
        self._script = self.redis.register_script(b"#!lua flags=allow-oom\n" + script)
        self._admitting_script = self.redis.register_script(b"#!lua\n" + script)
        self._lease = microseconds(settings.lease_seconds)
        self._backoff = microseconds(settings.retry_seconds)
        self._may_forget = settings.redis_may_forget
        self._claimers: defaultdict[str, _Claimer] = defaultdict(_Claimer)
        self._claiming = threading.Lock()
        self._is_fit = False
        with suppress(redis.ConnectionError, redis.TimeoutError):  # Then it is checked when it first answers.
            self._check_fitness()

    def _check_fitness(self) -> None:
        if reason := unfitness(self.redis, FORMAT, may_forget=self._may_forget):
            raise UnfitRedis(reason)
        self._is_fit = True

    def run(self, *arguments: Any) -> Any:
        """One operation of the script."""
        if not self._is_fit:
            self._check_fitness()
        return (self._admitting_script if arguments[0] in ADMISSIONS else self._script)(args=arguments)

    def submit(self, jobs: Sequence[NewJob]) -> tuple[list[str], list[str], int]:
        """The id that stands for each job (or a word of refusal), the models to wake, and the time if it is known."""
        ids, asleep, created = self.run("submit", *(value for job in jobs for value in job))
        return names(ids), names(asleep), created

    def claim(
        self,
        model: str,
        room: int,
        window: int,
        spare: int = 0,
        hardware: str | None = None,
        weights: str = "",
        passed: Passed = NONE_PASSED,
    ) -> Claimed:
        """Gives nothing to weights other than those that the model's workers have announced.

        After an error, the next call for the model gives the jobs that the failed one had taken, whatever its room.
        """
        with self._claiming:
            claimer = self._claimers[model]
            token, own = claimer.token, queue_of(model, hardware)
            terms = (self._lease, room, window, spare, own, weights, *map(" ".join, passed))
            jobs, needed, wake, used_up = self.run("claim", model, claimer.name, claimer.number, token, *terms)
            if used_up:
                self._claimers[model] = _Claimer(claimer.name, claimer.number + 1)
        claims = [
            Claim(id.decode(), token, cost, task.decode(), spec, lane.decode(), waited / 1e6, *names(owners))
            for id, cost, task, spec, lane, waited, *owners in jobs
        ]
        return Claimed(claims, needed, names(wake))

    def renew(self, claims: Sequence[Claim]) -> list[Claim]:
        """Extends the leases, and gives the claims that no longer hold."""
        lost = self.run("renew", self._lease, *(value for x in claims for value in (x.id, x.token)))
        return [claims[position] for position in lost]

    def save_pieces(self, claim: Claim, results: dict[int, bytes], cost: int, timings: dict[str, float]) -> str:
        """Gives "go", "share" or "stop"."""
        pairs = (value for pair in results.items() for value in pair)
        return str(self.run("save_pieces", claim.id, claim.token, cost, orjson.dumps(timings), *pairs).decode())

    def saved_pieces(self, id: str) -> tuple[dict[int, bytes], dict[str, float]]:
        """The results and timings that earlier attempts have left."""
        saved = dict(self.redis.hscan_iter(f"fq:pieces:{id}", count=500))
        timings = orjson.loads(saved.pop(b"timings", b"{}"))
        return {int(part): result for part, result in saved.items()}, timings

    def commit(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Ends the attempts whose claims still hold. Gives the stored results that no job in Redis points to."""
        rows = ((x.claim.id, x.claim.token, x.ending, x.body, orjson.dumps(x.timings)) for x in outcomes)
        pointers = self.run("commit", self._backoff, *(value for row in rows for value in row))
        pairs = zip(outcomes, pointers, strict=True)
        return [x.body.decode() for x, pointer in pairs if x.ending == "stored" and pointer != x.body]

    def get(self, id: str) -> Record | None:
        return {name.decode(): value for name, value in self.redis.hgetall(f"fq:job:{id}").items()} or None

    def cancel(self, id: str) -> Record | None:
        return as_record(self.run("cancel", id))

    def page(
        self, after: str, limit: int, status: str, model: str, task: str, key: str = OPERATOR
    ) -> tuple[dict[str, Record], str]:
        """Newest first, and where to go on from. "" matches anything. A page may be short and not the last."""
        cursor, ids = self.run("list", key, after, limit, status, model, task)
        return {id: record for id in names(ids) if (record := self.get(id))}, cursor.decode()

    def sweep(self, *, calm: float = 0) -> list[str]:
        """Lapsed leases are reaped only once Redis has taken sweeps for `calm` seconds, with no gap as long."""
        return names(self.run("sweep", microseconds(calm)))

    def is_new_store(self, url: str) -> bool:
        """Whether no role has ever seen a store there, and no job may be waiting for one."""
        return not (self.redis.sismember("fq:stores", url) or any(map(int, self.redis.hvals("fq:unfinished"))))

    def note_store(self, url: str) -> None:
        self.redis.sadd("fq:stores", url)

    def remember(self, name: str, value: str, seconds: int) -> str:
        """Keeps a value for a while, unless the name already has one. Gives the one that stands."""
        earlier = self.redis.set(f"fq:memo:{name}", value, nx=True, get=True, ex=seconds)
        return value if earlier is None else str(earlier.decode())

    def recall(self, name: str) -> str | None:
        value = self.redis.get(f"fq:memo:{name}")
        return None if value is None else str(value.decode())

    def listen_until(self, stop: threading.Event, name: Channel, hear: Callable[[list[str] | None], object]) -> None:
        """`hear` gets the words of each message, and None whenever some may have been missed."""
        while not stop.is_set():
            with suppress(redis.RedisError), self.redis.pubsub() as channel:
                channel.subscribe(name)
                while True:
                    message = channel.get_message(timeout=QUIET_SECONDS)
                    if stop.is_set():
                        return
                    if message is None:
                        channel.ping()  # A connection that died silently would never say so.
                    elif message["type"] == "subscribe":
                        hear(None)
                    elif message["type"] == "message":
                        hear(message["data"].decode().split())
            stop.wait(RECONNECT_SECONDS)


def reach(settings: Settings) -> Records:
    """For a command, which has no reason to wait for Redis."""
    records = Records(settings)
    try:
        records.redis.ping()
    except redis.RedisError as error:
        raise SetupError(f"the Redis of FRAMEQUEUE_REDIS_URL does not answer: {error}") from error
    return records
