"""Group commit: the jobs that arrive while one write is being synced share the next."""

import asyncio
from collections.abc import Sequence

from framequeue.schema.errors import JobError
from framequeue.state import jobs
from framequeue.state.jobs import Accepted, NewJob
from framequeue.tasks.queue import Queue

LARGEST_GROUP = 512


class SubmissionGroups:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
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
            answers: Sequence[Accepted | Exception]
            try:
                answers = await self._submit([job for job, _ in group])
            except Exception as error:
                answers = [error] * len(group)
            for (_, future), answer in zip(group, answers, strict=True):
                if future.cancelled():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)

    async def _submit(self, new: list[NewJob]) -> list[Accepted | JobError]:
        if not self._queue.store_is_set_up:
            await asyncio.to_thread(self._queue.set_up_store)
        answers, asleep = await self._queue.state.run_async(jobs.submit(new))
        if asleep:
            await asyncio.to_thread(self._queue.wake, asleep)  # Celery cannot be awaited.
        return answers
