"""`framequeue.AsyncClient`"""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Coroutine, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self, Unpack

from framequeue.client.async_connection import AsyncConnection
from framequeue.client.blocking import Result
from framequeue.client.inputs import PathName, Source
from framequeue.client.local import locator
from framequeue.client.mapping import files_of, first_is_due, progress_bar
from framequeue.client.operations import LOOK_SECONDS, JobOptions, Operations, client_settings
from framequeue.client.results import Item, Succeeded
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.job import Job

# How long a caller who leaves is held up, so that their job is canceled.
LEAVING_SECONDS = LOOK_SECONDS + 1


class AsyncClient(Operations):
    """`Client` for asyncio, with the same arguments, methods and errors. The tasks of one event loop may share it."""

    _service: AsyncConnection

    def __init__(
        self, url: str | None = None, key: str | None = None, *, data: PathName | None = None, patient: bool = True
    ) -> None:
        settings = client_settings(url, key, data)
        super().__init__(AsyncConnection(locator(settings), settings.key, patient=patient))
        self._followers: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Also cancels the jobs that `run`, `stream` and `map` are still following."""
        await _stop(self._followers)
        await self._service.close()

    async def run(
        self, task: str, *sources: Source, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Succeeded:
        """Submits a job and waits for it. A timeout, or being cancelled, cancels the job."""
        follower = self._follow(super().run(task, *sources, timeout=timeout, **options))
        try:
            return await _outcome(follower)
        finally:
            await _stop([follower])

    async def stream(self, task: str, *sources: Source, **options: Unpack[JobOptions]) -> AsyncGenerator[str]:
        """The job's text, piece by piece as it is written. Leaving early cancels the job."""
        written: asyncio.Queue[str] = asyncio.Queue()
        pieces = super().stream(task, *sources, **options)

        async def read() -> None:
            async for piece in pieces:
                written.put_nowait(piece)

        follower = self._follow(read())
        follower.add_done_callback(lambda _: written.put_nowait(""))
        try:
            while piece := await written.get():
                yield piece
            await _outcome(follower)
        finally:
            await _stop([follower])

    async def map(
        self,
        task: str,
        sources: PathName | Iterable[Source] | AsyncIterable[Source],
        *,
        concurrency: int = 32,
        progress: bool = True,
        **options: Unpack[JobOptions],
    ) -> AsyncGenerator[Item]:
        """A job for each source, or each file of a folder, in their order. One that fails does not stop the rest."""
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        if isinstance(sources, str | os.PathLike):
            sources = await asyncio.to_thread(files_of, sources)
        places = asyncio.Semaphore(concurrency)
        begun: deque[asyncio.Task[Item]] = deque()

        async def item(source: Source) -> Item:
            async with places:
                ended = await self._item(task, source, options)
            advance()
            return ended

        with progress_bar(task, sources, shown=progress) as advance:
            try:
                async with aclosing(_each(sources)) as each:
                    async for source in each:
                        begun.append(self._follow(item(source)))
                        while first_is_due(begun, concurrency):
                            yield await _outcome(begun[0])
                            begun.popleft()
                while begun:
                    yield await _outcome(begun[0])
                    begun.popleft()
            finally:
                await _stop(begun)

    def _follow(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """In a task of its own, it can still cancel its job where the caller can await nothing more.

        That is so in a generator that was dropped, and in a FastAPI response whose client has hung up.
        """

        def forget(ended: asyncio.Task[Result]) -> None:
            self._followers.discard(ended)
            if not ended.cancelled():
                ended.exception()  # Or asyncio would log an error that came after its caller had left.

        self._followers.add(follower := asyncio.create_task(work))
        follower.add_done_callback(forget)
        return follower

    async def _submit_unseen(self, task: str, sources: Sequence[Source], options: JobOptions, wait: float = 0) -> Job:
        submitting = asyncio.create_task(super()._submit_unseen(task, sources, options, wait))
        try:
            return await asyncio.shield(submitting)
        except asyncio.CancelledError as cause:  # The job may exist already, and only the reply has its id.
            with suppress(JobError, SetupError, TimeoutError):
                await self._abandon(await asyncio.wait_for(submitting, LEAVING_SECONDS), cause)
            raise


async def _outcome(follower: asyncio.Task[Result]) -> Result:
    if not follower.done():
        await asyncio.wait([follower])
    if follower.cancelled():
        raise SetupError("the client was closed while it waited for a job")
    return follower.result()


async def _stop(followers: Collection[asyncio.Task[Any]]) -> None:
    if running := [x for x in followers if not x.done()]:
        for follower in running:
            if not follower.cancelling():  # A second time would interrupt it as it cancels its job.
                follower.cancel()
        await asyncio.wait(running, timeout=LEAVING_SECONDS)


async def _each(sources: Iterable[Source] | AsyncIterable[Source]) -> AsyncGenerator[Source]:
    if isinstance(sources, AsyncIterable):
        async for source in sources:
            yield source
    else:
        for source in sources:
            yield source
