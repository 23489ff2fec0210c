"""A job's changes of status and its growing text, as server-sent events."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import suppress

import orjson
from fastapi.sse import ServerSentEvent

from framequeue.api.service import Service
from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.errors import JobError
from framequeue.state.errors import RedisError
from framequeue.state.jobs import JobRecord

# Only a job's end is announced. Its start shows at the next look, or with its first text.
SECONDS_BETWEEN_LOOKS = 0.5
LOOKS_A_SECOND = 200  # By all of a key's streams, so that thousands of them leave time for other requests.


class EventStream:
    def __init__(self, service: Service, id: str) -> None:
        self._service = service
        self._id = id
        self._status = ""
        self._draft = ("", "")
        self._sent = ""

    async def events(self) -> AsyncGenerator[ServerSentEvent]:
        service, key = self._service, self._service.key.name

        def hear(token: str, text: str) -> None:
            self._draft = token, text
            woken.set()

        with service.waiters.watch(self._id) as woken, service.subscriber.drafts(self._id, hear):
            service.streams[key] += 1
            try:
                while not service.waiters.closing:
                    woken.clear()
                    record = await service.record(self._id)
                    for event in await self._new_events(record):
                        yield event
                    if not record.is_unfinished:
                        return
                    pause = max(SECONDS_BETWEEN_LOOKS, service.streams[key] / LOOKS_A_SECOND)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), pause)
            except JobError as error:
                failure = {"code": error.code, "message": without_secrets_in(error.message)}
                yield ServerSentEvent(event="failure", data=failure)
            except RedisError:
                yield ServerSentEvent(event="failure", data={"code": "redis_unavailable", "message": "connect again"})
            finally:
                service.streams[key] -= 1

    async def _new_events(self, record: JobRecord) -> list[ServerSentEvent]:
        status = []
        if record.status != self._status:
            self._status = record.status
            job = await self._service.view(record)
            status.append(ServerSentEvent(event="status", raw_data=job.decode()))
            if self._status == "succeeded":
                return self._text(orjson.loads(job)["result"].get("text")) + status
        token, draft = self._draft
        # An attempt that has lost its claim may go on writing for a moment.
        return status + (self._text(draft) if record.is_unfinished and token == record.token else [])

    def _text(self, text: object) -> list[ServerSentEvent]:
        if not isinstance(text, str) or text == self._sent:
            return []
        offset = len(os.path.commonprefix([self._sent, text]))  # noqa: RUF071  (text, not paths)
        self._sent = text
        return [ServerSentEvent(event="text", data={"offset": offset, "text": text[offset:]})]
