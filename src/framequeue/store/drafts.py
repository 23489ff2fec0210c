"""The text of running jobs, on its way from workers to the clients that follow them.

It goes through the channel fq:draft:ID and is never stored. Each message has the claim's token and all the text so
far, so one that is missed costs nothing.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
import redis.asyncio

from framequeue.settings import Settings
from framequeue.store.records import RECONNECT_SECONDS, SOCKET_TIMEOUT, Claim

SECONDS_BETWEEN_SENDS = 0.03
TIMEOUTS: dict[str, Any] = {"socket_timeout": SOCKET_TIMEOUT, "socket_connect_timeout": SOCKET_TIMEOUT}


def _channel(id: str) -> str:
    return f"fq:draft:{id}"


class DraftSender:
    def __init__(self, settings: Settings) -> None:
        self._redis = redis.Redis.from_url(settings.redis_url, **TIMEOUTS)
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
            with suppress(redis.RedisError), self._redis.pipeline(transaction=False) as pipeline:
                for claim, text in drafts.items():
                    pipeline.publish(_channel(claim.id), f"{claim.token} {text}".encode(errors="replace"))
                pipeline.execute()
            time.sleep(SECONDS_BETWEEN_SENDS)


class DraftReceiver:
    """One connection to Redis serves all of an event loop's followers, for as long as there are any."""

    def __init__(self, settings: Settings) -> None:
        self._url = settings.redis_url
        self._followers: defaultdict[str, set[Callable[[bytes, str], None]]] = defaultdict(set)
        self._changed = False
        self._listener: asyncio.Task[None] | None = None

    @contextmanager
    def following(self, id: str, hear: Callable[[bytes, str], None]) -> Iterator[None]:
        """`hear` gets each of the job's drafts, after the token of the attempt that wrote it."""
        (followers := self._followers[_channel(id)]).add(hear)
        self._changed = True
        if not self._listener or self._listener.done():
            self._listener = asyncio.create_task(self._listen())
        try:
            yield
        finally:
            followers.remove(hear)
            if not followers:
                del self._followers[_channel(id)]
                self._changed = True

    async def _listen(self) -> None:
        while self._followers:
            try:
                async with redis.asyncio.Redis.from_url(self._url, **TIMEOUTS) as client, client.pubsub() as channels:
                    await self._pass_on(channels)
            except redis.RedisError:
                await asyncio.sleep(RECONNECT_SECONDS)

    async def _pass_on(self, channels: Any) -> None:
        subscribed: set[str] = set()
        while self._followers:
            if self._changed or not subscribed:
                self._changed, before, subscribed = False, subscribed, set(self._followers)
                if added := subscribed - before:
                    await channels.subscribe(*added)
                if removed := before - subscribed:
                    await channels.unsubscribe(*removed)
            if message := await channels.get_message(ignore_subscribe_messages=True, timeout=SECONDS_BETWEEN_SENDS):
                token, _, text = message["data"].partition(b" ")
                for hear in self._followers.get(message["channel"].decode(), ()):
                    hear(token, text.decode())
