"""The text of running jobs, on its way from workers to the clients that follow them.

It goes through the channel fq:draft:ID and is never stored. Each message has the claim's token and all the text so
far, so one that is missed costs nothing.
"""

import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import redis
import redis.asyncio

from framequeue.settings import Settings
from framequeue.store.records import SOCKET_TIMEOUT, Claim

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


async def drafts(settings: Settings, id: str) -> AsyncGenerator[tuple[bytes, str]]:
    """A job's drafts, each with the token of the attempt that wrote it. Raises if Redis goes away."""
    async with redis.asyncio.Redis.from_url(settings.redis_url, **TIMEOUTS) as client, client.pubsub() as channel:
        await channel.subscribe(_channel(id))
        while True:
            if message := await channel.get_message(ignore_subscribe_messages=True, timeout=1):
                token, _, text = message["data"].partition(b" ")
                yield token, text.decode()
