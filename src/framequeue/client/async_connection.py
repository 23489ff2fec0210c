"""A connection that never holds up its event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import SecretStr

from framequeue.client.blocking import Result
from framequeue.client.connection import BaseConnection, Location

READ_BYTES = 2**20


class _ReadInThread(httpx.AsyncByteStream):
    """A request's body that comes from files, which httpx would read in the event loop."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while block := await asyncio.to_thread(self._read):
            yield block

    def _read(self) -> bytes:
        block = bytearray()
        for chunk in self._chunks:
            block += chunk
            if len(block) >= READ_BYTES:
                break
        return bytes(block)


class AsyncConnection(BaseConnection[httpx.AsyncClient]):
    def __init__(self, locate: Callable[[], Location], key: SecretStr | None, *, patient: bool = True) -> None:
        super().__init__(httpx.AsyncClient, locate, key, patient=patient)
        self._opening = asyncio.Lock()
        self._is_open = False

    async def close(self) -> None:
        if self._is_open:
            await self.http.aclose()

    async def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        async with self._opening:
            if not self._is_open:  # Only now, since a local service may have to start.
                await self.call_blocking(self._open)
                self._is_open = True
        return await super().send(method, path, **options)

    async def exchange(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        if isinstance(request.stream, httpx.SyncByteStream) and not isinstance(request.stream, httpx.ByteStream):
            request.stream = _ReadInThread(request.stream)
        response = await self.http.send(request, stream=stream)
        if not response.is_success:
            await response.aread()
        return response

    async def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent]:
        async with aclosing(response), aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                yield event

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call_blocking(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.to_thread(work, *arguments)
