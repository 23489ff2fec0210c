"""A connection that never holds up its event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from http.cookiejar import CookieJar
from typing import Any

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import SecretStr

from framequeue.client.blocking import Result
from framequeue.client.connection import LIMITS, TIMEOUT, BaseConnection, Location

READ_BYTES = 2**20
# At each request, httpx's pool takes time by the square of its connections, and a loop may wait for hundreds of jobs.
POOLS = 32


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
        super().__init__(locate, key, patient=patient)
        self._opening: asyncio.Task[None] | None = None
        self._pools: dict[httpx.AsyncClient, int] = {}  # With their requests in flight.

    def _make_http(self, *, trust_env: bool) -> httpx.AsyncClient:
        shared: dict[str, Any] = {"verify": httpx.create_ssl_context(trust_env=trust_env), "cookies": CookieJar()}
        pools = [httpx.AsyncClient(timeout=TIMEOUT, limits=LIMITS, trust_env=trust_env, **shared) for _ in range(POOLS)]
        self._pools = dict.fromkeys(pools, 0)
        return pools[0]

    async def close(self) -> None:
        for pool in self._pools:
            await pool.aclose()

    async def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        # Only now, since a local service may have to start.
        self._opening = self._opening or asyncio.create_task(asyncio.to_thread(self._open))
        try:
            await asyncio.shield(self._opening)
        except Exception:
            self._opening = None  # The next request tries again.
            raise
        return await super().send(method, path, **options)

    async def exchange(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        if isinstance(request.stream, httpx.SyncByteStream) and not isinstance(request.stream, httpx.ByteStream):
            request.stream = _ReadInThread(request.stream)
        pool = min(self._pools, key=self._pools.__getitem__)
        self._pools[pool] += 1
        try:
            response = await pool.send(request, stream=stream)
        finally:
            self._pools[pool] -= 1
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
