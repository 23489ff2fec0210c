"""What the routes do with the queue, whichever protocol they speak."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import orjson
from fastapi import Depends, Request
from redis import RedisError

from framequeue.api import views
from framequeue.api.guard import Activity
from framequeue.api.intake import Intake
from framequeue.api.waiters import Waiters
from framequeue.catalog import load_catalog
from framequeue.jobs.errors import JobError, PassingError
from framequeue.jobs.job import UNFINISHED
from framequeue.jobs.request import JobRequest
from framequeue.jobs.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.store.records import Record
from framequeue.store.sources import scheme
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.tasks.submission import new_job

WORKERS_FRESH_SECONDS = 0.25


def unfinished(record: Record) -> bool:
    return record["status"].decode() in UNFINISHED


def no_such_job(id: str) -> JobError:
    return JobError("not_found", f"there is no job {id!r}")


class Service:
    def __init__(self, settings: Settings, named_models: Sequence[str] = (), owner_token: str = "") -> None:
        self.settings = settings
        self.owner_token = owner_token
        self.router = Router(load_catalog(settings.catalog))
        self.named_models = [self.router.entry(name).name for name in named_models]
        self.queue = Queue(settings)
        self.waiters = Waiters(self.queue.records)
        self.activity = Activity()
        self._workers: list[WorkerInfo] = []
        self._workers_read_at = -WORKERS_FRESH_SECONDS

    def intake(self) -> Intake:
        return Intake(self.queue.blobs, self.settings.max_file_bytes)

    async def submit(self, request: JobRequest, intake: Intake, once: str | None = None) -> str:
        """Gives the job's id, once it is on disk."""
        model, params = self.router.route(request)
        came_along = {file.url for file in intake.files}
        for given in request.inputs:
            urls = [url if url in came_along else await self._admit(url.strip(), intake) for url in given.urls]
            if given.frames:
                given.frames = urls
            elif urls:
                given.url = urls[0]
        job = new_job(intake.id, request, model, params, intake.files, once)
        intake.keep = True  # If Redis's answer is lost, the job may exist all the same.
        try:
            id = await asyncio.wrap_future(self.queue.submit(job))
        except JobError:
            intake.keep = False
            raise
        intake.keep = id == intake.id
        return id

    async def _admit(self, url: str, intake: Intake) -> str:
        if scheme(url) == "data":
            return await intake.add_data_url(url)
        if scheme(url) in ("file", "upload"):  # These are looked for; the others only read.
            await asyncio.to_thread(self.queue.sources.check, url)
        else:
            self.queue.sources.check(url)
        return url

    async def record(self, id: str, wait: float = 0) -> Record:
        """The job's record: as soon as it has ended, or else after `wait` seconds."""
        deadline = time.monotonic() + wait
        with self.waiters.watch(id) as woken:
            while True:
                woken.clear()
                record = await asyncio.to_thread(self.queue.records.get, id)
                if record is None:
                    raise no_such_job(id)
                left = deadline - time.monotonic()
                if not unfinished(record) or left <= 0 or self.waiters.closing:
                    return record
                try:
                    await asyncio.wait_for(woken.wait(), left)
                except TimeoutError:
                    deadline = 0  # The loop's coarser clock may ring a moment early.

    async def answer(self, id: str, give_up: Callable[[], Awaitable[None]]) -> Any:
        """Waits for the result of a job that only its request knows, and deletes the job. `give_up` may raise."""
        try:
            while unfinished(record := await self.record(id, wait=2)):
                if self.waiters.closing:
                    raise PassingError("interrupted", "the server is stopping; send the request again")
                await give_up()
            if record["status"] != b"succeeded":
                raise JobError(**orjson.loads(record.get("error", b'{"code":"canceled","message":"canceled"}')))
            return orjson.loads(await self.outcome(record))["result"]
        finally:
            with suppress(JobError, RedisError):
                await asyncio.to_thread(self.queue.delete, id)

    async def workers(self) -> list[WorkerInfo]:
        if time.monotonic() - self._workers_read_at > WORKERS_FRESH_SECONDS:
            self._workers = (await asyncio.to_thread(self.queue.fleet.overview)).workers
            self._workers_read_at = time.monotonic()
        return self._workers

    async def outcome(self, record: Record) -> bytes:
        if "pointer" not in record:
            return record.get("outcome", views.NO_OUTCOME)

        def read() -> bytes:
            with self.queue.blobs.open(record["pointer"].decode()) as file:
                return file.read()

        return await asyncio.to_thread(read)

    async def view(self, id: str, record: Record) -> bytes:
        workers = await self.workers() if record["status"] == b"queued" else []
        return views.whole(id, record, workers, await self.outcome(record))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
