"""Thumbnails, on their way from a dispatcher's decoding child to the API or to a batch's report.

fq:previews      list     orders
fq:preview:ID    channel  the answer to one, which is never stored: a JPEG, or a failure as JSON
"""

import asyncio
import secrets
from typing import Any

import orjson
import redis
import redis.asyncio
from pydantic import BaseModel, Field

from framequeue.jobs.errors import JobError
from framequeue.settings import Settings
from framequeue.store.drafts import TIMEOUTS
from framequeue.store.records import QUIET_SECONDS

ORDERS = "fq:previews"
MAX_ORDERS = 256
PATIENCE_SECONDS = 30


class Order(BaseModel):
    url: str
    size: int
    start: float = 0
    end: float | None = None
    channel: str = Field(default_factory=lambda: f"fq:preview:{secrets.token_hex(16)}")


async def order_preview(settings: Settings, order: Order) -> bytes:
    async with redis.asyncio.Redis.from_url(settings.redis_url, **TIMEOUTS) as client, client.pubsub() as channel:
        await channel.subscribe(order.channel)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (message := await channel.get_message(timeout=1)) or message["type"] != "message":
                    if message and message["type"] == "subscribe":  # Only now can the answer not be missed.
                        placing: Any = client.pipeline()
                        placing.rpush(ORDERS, order.model_dump_json()).ltrim(ORDERS, -MAX_ORDERS, -1)
                        await placing.expire(ORDERS, PATIENCE_SECONDS).execute()
        except TimeoutError:
            cause = "the file is too slow to read, or no `framequeue dispatcher` is running"
            raise JobError("no_thumbnail", f"no thumbnail came in {PATIENCE_SECONDS} s: {cause}") from None
    answer: bytes = message["data"]
    if answer.startswith(b"{"):
        raise JobError(**orjson.loads(answer))
    return answer


class Orders:
    def __init__(self, settings: Settings) -> None:
        self._redis: Any = redis.Redis.from_url(settings.redis_url, **TIMEOUTS)

    def wait(self) -> bool:
        """Whether there is an order within a few seconds. It stays where it is."""
        return bool(self._redis.blmove(ORDERS, ORDERS, QUIET_SECONDS, "LEFT", "LEFT"))

    def take(self) -> Order | None:
        """The next that is still awaited, or None after a quiet second."""
        while taken := self._redis.blpop([ORDERS], 1):
            order = Order.model_validate_json(taken[1])
            if self._redis.pubsub_numsub(order.channel)[0][1]:
                return order
        return None

    def answer(self, order: Order, answer: bytes) -> None:
        self._redis.publish(order.channel, answer)
