"""Group commit: the jobs that arrive while one write is being synced share the next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from framequeue.store.records import NewJob
from framequeue.tasks.queue import Accepted, Queue

LARGEST_GROUP = 512


class Submissions:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._thread = ThreadPoolExecutor(1, "submissions")
        self._waiting: list[tuple[NewJob, asyncio.Future[Accepted]]] = []
        self._writer: asyncio.Task[None] | None = None

    def add(self, job: NewJob) -> asyncio.Future[Accepted]:
        """Resolves once the job is on disk."""
        loop = asyncio.get_running_loop()
        self._waiting.append((job, future := loop.create_future()))
        if not self._writer or self._writer.done():
            self._writer = loop.create_task(self._write())
        return future

    async def _write(self) -> None:
        while group := self._waiting[:LARGEST_GROUP]:
            del self._waiting[:LARGEST_GROUP]
            answers: list[Accepted | Exception]
            try:
                answers = await asyncio.wrap_future(self._thread.submit(self._queue.submit, [job for job, _ in group]))
            except Exception as error:
                answers = [error] * len(group)
            for (_, future), answer in zip(group, answers, strict=True):
                if future.cancelled():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
