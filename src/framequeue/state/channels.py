"""Messages that are never stored.

fq:finished    the ids of jobs that have just ended
fq:deliveries  a webhook is due
fq:batches     a batch needs a dispatcher
fq:draft:ID    a claim's token, and all the text that its job has so far, so that a missed message costs nothing
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal, cast

import redis.asyncio
import redis.asyncio.retry
from redis.backoff import NoBackoff

from framequeue.state.claims import Claim
from framequeue.state.connection import QUIET_SECONDS, SOCKET_TIMEOUT, TIMEOUTS, State
from framequeue.state.errors import RedisError

RECONNECT_SECONDS = 0.25
SECONDS_BETWEEN_DRAFTS = 0.03

Hear = Callable[[bytes | None], object]


class Subscriber:
    """One connection for all the listeners of an event loop. It works while `run` does."""

    def __init__(self, state: State) -> None:
        self._url = state.url
        self._listeners: defaultdict[str, set[Hear]] = defaultdict(set)
        self._changed = asyncio.Event()

    @contextmanager
    def listening(self, channel: str, hear: Hear) -> Iterator[None]:
        """`hear` gets each message. It gets None whenever the subscription begins, since some may have been missed."""
        (listeners := self._listeners[channel]).add(hear)
        self._changed.set()
        try:
            yield
        finally:
            listeners.remove(hear)
            if not listeners:
                del self._listeners[channel]
                self._changed.set()

    def finished_jobs(self, hear: Callable[[list[str] | None], object]) -> AbstractContextManager[None]:
        return self.listening("fq:finished", lambda ids: hear(ids.decode().split() if ids else None))

    def due(self, kind: Literal["deliveries", "batches"], hear: Callable[[], object]) -> AbstractContextManager[None]:
        return self.listening(f"fq:{kind}", lambda _: hear())

    def drafts(self, id: str, hear: Callable[[str, str], object]) -> AbstractContextManager[None]:
        """`hear` gets the token of the attempt that wrote a draft, and its text."""
        return self.listening(f"fq:draft:{id}", lambda draft: draft and hear(*draft.decode().split(" ", 1)))

    async def run(self) -> None:
        """Until it is cancelled. It connects again after an outage or a failover."""
        while True:
            client = redis.asyncio.Redis.from_url(
                self._url, single_connection_client=True, retry=redis.asyncio.retry.Retry(NoBackoff(), 0), **TIMEOUTS
            )
            try:
                async with client, client.pubsub() as channels, asyncio.TaskGroup() as tasks:
                    await cast(Any, channels).connect()
                    tasks.create_task(self._read(channels))
                    tasks.create_task(self._write(channels))
                    tasks.create_task(self._watch_role(client))
            except* RedisError:
                await asyncio.sleep(RECONNECT_SECONDS)

    async def _watch_role(self, client: Any) -> None:
        """A former primary goes on serving subscribers, with no word of the change. `client` connected just before."""
        while (await client.info("replication")).get("role", "master") == "master":
            await asyncio.sleep(QUIET_SECONDS)
        raise redis.ReadOnlyError("Redis has become a replica")

    async def _read(self, channels: Any) -> None:
        while True:
            # `_write` pings, so silence means a connection that has died without saying so.
            if (message := await channels.get_message(timeout=QUIET_SECONDS + SOCKET_TIMEOUT)) is None:
                raise redis.TimeoutError("Redis has stopped answering a subscriber")
            if message["type"] in ("subscribe", "message"):
                for hear in self._listeners.get(message["channel"].decode(), ()):
                    hear(message["data"] if message["type"] == "message" else None)

    async def _write(self, channels: Any) -> None:
        subscribed: set[str] = set()
        while True:
            self._changed.clear()
            before, subscribed = subscribed, set(self._listeners)
            if added := subscribed - before:
                await channels.subscribe(*added)
            if removed := before - subscribed:
                await channels.unsubscribe(*removed)
            if not (added or removed):
                await channels.ping()
            with suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._changed.wait()


class DraftSender:
    def __init__(self, state: State) -> None:
        self._redis = state.client
        self._latest: dict[Claim, str] = {}
        self._offered = threading.Condition()

    def offer(self, claim: Claim, text: str) -> None:
        """Never waits for Redis: the model must go on while it is away."""
        with self._offered:
            self._latest[claim] = text
            self._offered.notify()

    def send_forever(self) -> None:
        while True:
            with self._offered:
                self._offered.wait_for(lambda: self._latest)
                drafts, self._latest = self._latest, {}
            with suppress(RedisError), self._redis.pipeline(transaction=False) as pipeline:
                for claim, text in drafts.items():
                    pipeline.publish(f"fq:draft:{claim.id}", f"{claim.token} {text}".encode(errors="replace"))
                pipeline.execute()
            time.sleep(SECONDS_BETWEEN_DRAFTS)
