"""A job's changes of status and its growing text, as server-sent events."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import orjson
from fastapi.sse import ServerSentEvent
from redis import RedisError

from framequeue.api.service import Service, unfinished
from framequeue.jobs.errors import JobError
from framequeue.store.drafts import drafts
from framequeue.store.records import Record

# Only a job's end is announced. Its start shows at the next look, or with its first text.
SECONDS_BETWEEN_LOOKS = 0.5


class Follower:
    def __init__(self, service: Service, id: str) -> None:
        self._service = service
        self._id = id
        self._status = b""
        self._draft = (b"", "")
        self._sent = ""

    async def events(self) -> AsyncGenerator[ServerSentEvent]:
        with self._service.waiters.watch(self._id) as woken:
            listening = asyncio.create_task(self._listen(woken))
            try:
                while not self._service.waiters.closing:
                    woken.clear()
                    record = await self._service.record(self._id)
                    for event in await self._news(record):
                        yield event
                    if not unfinished(record):
                        return
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), SECONDS_BETWEEN_LOOKS)
            except JobError as error:
                yield ServerSentEvent(event="failure", data={"code": error.code, "message": error.message})
            except RedisError:
                yield ServerSentEvent(event="failure", data={"code": "redis_unavailable", "message": "connect again"})
            finally:
                listening.cancel()

    async def _listen(self, woken: asyncio.Event) -> None:
        while True:
            with suppress(RedisError):
                async with aclosing(drafts(self._service.settings, self._id)) as arriving:
                    async for self._draft in arriving:
                        woken.set()
            await asyncio.sleep(SECONDS_BETWEEN_LOOKS)

    async def _news(self, record: Record) -> list[ServerSentEvent]:
        status = []
        if record["status"] != self._status:
            self._status = record["status"]
            job = await self._service.view(self._id, record)
            status.append(ServerSentEvent(event="status", raw_data=job.decode()))
            if self._status == b"succeeded":
                return self._text(orjson.loads(job)["result"].get("text")) + status
        token, draft = self._draft
        # An attempt that has lost its claim may go on writing for a moment.
        return status + (self._text(draft) if unfinished(record) and token == record.get("token") else [])

    def _text(self, text: object) -> list[ServerSentEvent]:
        if not isinstance(text, str) or text == self._sent:
            return []
        offset = len(os.path.commonprefix([self._sent, text]))  # noqa: RUF071  (text, not paths)
        self._sent = text
        return [ServerSentEvent(event="text", data={"offset": offset, "text": text[offset:]})]
