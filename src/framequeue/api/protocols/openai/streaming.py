"""A reply in chunks, which begins only with the first of them, so that an early error still gets its status."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from framequeue.api.openai_errors import envelope
from framequeue.api.problems import redis_unavailable
from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.errors import JobError
from framequeue.state.errors import RedisError

HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def _event(data: bytes, *, last: bool = False) -> dict[str, Any]:
    return {"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": not last}


class ChunkStream(Response):
    def __init__(
        self, head: dict[str, Any], chunks: AsyncGenerator[dict[str, Any]], end: Callable[[], Awaitable[None]]
    ) -> None:
        """Each chunk gets the fields of `head`. `end` is called however the reply ends."""
        super().__init__()
        self._head = head
        self._chunks = chunks
        self._end = end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.create_task(self._write(send))
        hanging_up = asyncio.ensure_future(receive())  # The body has been read, so nothing else can come.
        try:
            await asyncio.wait([writing, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()
        finally:
            writing.cancel()
            hanging_up.cancel()
            await self._end()

    async def _write(self, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            await send(_event(orjson.dumps(self._head | first)))
            try:
                async for chunk in chunks:
                    await send(_event(orjson.dumps(self._head | chunk)))
            except (JobError, RedisError) as fault:
                error = fault if isinstance(fault, JobError) else redis_unavailable(fault)
                await send(_event(orjson.dumps(envelope(500, error.code, without_secrets_in(error.message)))))
        await send(_event(b"[DONE]", last=True))
