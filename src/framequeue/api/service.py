"""What the routes do with the queue, whichever protocol they speak."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from framequeue.api.auth.callers import Callers
from framequeue.api.auth.guard import Activity
from framequeue.api.group_commit import SubmissionGroups
from framequeue.api.parsing.incoming_files import IncomingFiles
from framequeue.api.thread_pools import Allowances, Arguments, Result, in_store_thread
from framequeue.api.waiters import Waiters
from framequeue.catalog import load_catalog
from framequeue.inputs.network_guard import check_webhook
from framequeue.schema.addresses import scheme
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.keys import OPERATOR, Key
from framequeue.schema.request import Input, JobRequest
from framequeue.schema.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.state import fleet, jobs, retention
from framequeue.state.channels import Subscriber
from framequeue.state.encoding import for_key
from framequeue.state.errors import RedisError
from framequeue.state.fleet import Overview
from framequeue.state.jobs import Accepted, JobRecord, NewJob, as_job_error
from framequeue.state.quota import Quota
from framequeue.storage.results import PICTURE_ADDRESS, read_picture
from framequeue.tasks import job_json
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.tasks.submission import new_job

WORKERS_FRESH_SECONDS = 0.25
HANG_UP_SECONDS = 5  # A wait looks this often whether its client is still there.
S3_TIMEOUT = 4  # A caller is waiting, and can be told to try again.


@dataclass
class _Workers:
    """One reading serves every request for a moment."""

    reading: asyncio.Task[Overview] | None = None
    began: float = 0


class Service:
    """A route gets a copy that acts as its caller's key, and reaches nothing of another's."""

    def __init__(self, settings: Settings, named_models: Sequence[str] = (), owner_token: str = "") -> None:
        self.settings = settings
        self.router = Router(load_catalog(settings.catalog))
        self.named_models = [self.router.entry(name).name for name in named_models]
        self.queue = Queue(settings.model_copy(update={"s3_timeout": settings.s3_timeout or S3_TIMEOUT}))
        self._submissions = SubmissionGroups(self.queue)
        self.waiters = Waiters()
        self.subscriber = Subscriber(self.queue.state)
        self.run = self.queue.state.run_async
        self.streams: Counter[str] = Counter()  # Of events, by key.
        self.activity = Activity()
        self.callers = Callers(settings, self.queue.state, owner_token)
        self._allowances = Allowances()
        self._workers = _Workers()
        self.key = Key(name=OPERATOR)
        self._request: Request

    def serving(self, request: Request) -> "Service":
        service = copy.copy(self)
        service.key, service._request = request.state.key, request
        return service

    @property
    def url(self) -> str:
        """Where callers find this service."""
        return (self.settings.public_url or str(self._request.base_url)).rstrip("/")

    @property
    def is_owner(self) -> bool:
        """Whether the caller owns the data folder of a local `serve`."""
        return self.key.name == OPERATOR and self.callers.is_owner(self._request.headers)

    @property
    def quota(self) -> Quota:
        return Quota(self.key.name, self.key.max_stored_bytes or self.settings.max_stored_bytes)

    def incoming_files(self, idempotency_key: str | None = None) -> IncomingFiles:
        return IncomingFiles(
            self.queue, self.settings.max_file_bytes, self.quota, for_key(self.key.name, idempotency_key)
        )

    async def submit(self, request: JobRequest, files: list[bytes] | None = None) -> str:
        """Returns the job's id. `files` become its last inputs, and the list is emptied to free their memory."""
        async with self.incoming_files() as incoming:
            while files:
                request.inputs.append(Input(url=await incoming.add(files.pop(0))))
            return (await self.accept(request, incoming)).id

    async def accept(self, request: JobRequest, incoming: IncomingFiles) -> Accepted:
        """Returns once the job is on disk."""
        model, params = self.router.route(request)
        if request.webhook:
            check_webhook(request.webhook, self.settings.allow_networks)
        known = {file.url for file in incoming.files}
        for given in request.inputs:
            urls = [url if url in known else await self._admit(url.strip(), incoming) for url in given.urls]
            if given.frames:
                given.frames = urls
            elif urls:
                given.url = urls[0]
        job = new_job(incoming.id, request, model, params, incoming.files, incoming.idempotency_key)
        if incoming.size:
            job = job._replace(stored_bytes=incoming.size, max_stored_bytes=incoming.quota.limit)
        incoming.keep = True  # If Redis's answer is lost, the job may exist all the same.
        try:
            accepted = await self.enqueue(job)
        except JobError:
            incoming.keep = False
            raise
        incoming.keep = accepted.id == incoming.id
        return accepted

    async def enqueue(self, job: NewJob) -> Accepted:
        limit = self.key.max_queued or self.settings.max_queued
        job = job._replace(key=self.key.name, max_queued=limit, service_url=self.url if job.webhook else "")
        return await self._submissions.add(job)

    async def _admit(self, url: str, incoming: IncomingFiles) -> str:
        if scheme(url) == "data":
            return await incoming.add_data_url(url)
        if made := PICTURE_ADDRESS.fullmatch(url):  # A copy, since the job that made it may be deleted first.
            try:
                return await incoming.add(await self.picture(made[1], made[2]))
            except JobError as error:
                raise JobError("input_not_found", error.message) if error.code == "not_found" else error from None
        await self.check(url, incoming.id)
        return url

    async def check(self, url: str, job: str | None = None, *, owner: bool = False) -> None:
        """Refuses an address that the caller may not read. An upload then stays for as long as the job does."""
        sources = self.queue.sources_for(self.key, job) if job else self.queue.sources.for_key(self.key)
        match scheme(url):  # Two kinds are looked for; the others only read.
            case "file":
                await self.in_own_thread(url, sources.check, url, owner=owner)
            case "upload":
                await in_store_thread(sources.check, url)
            case _:
                sources.check(url)

    async def in_own_thread(
        self, url: str, call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """For a call that waits on the caller's bucket or folder at `url`."""
        async with self.turn("folder" if scheme(url) == "file" else "bucket"):
            return await asyncio.wrap_future(self._allowances.threads.submit(call, *args, **kwargs))

    @asynccontextmanager
    async def turn(self, kind: str) -> AsyncIterator[None]:
        """Limits how many calls of one kind a key has at once. Raises if the client leaves while it waits."""
        turns = self._allowances.turns[self.key.name, kind]
        has_waited = turns.locked()
        async with turns:
            if has_waited and await self._request.is_disconnected():
                raise ClientDisconnect
            yield

    async def record(self, id: str, wait: float = 0) -> JobRecord:
        """The job's record: as soon as it has ended, or else after `wait` seconds."""
        deadline = time.monotonic() + wait
        with self.waiters.watch(id) as woken:
            while True:
                woken.clear()
                record, packs = await self.run(jobs.find(self.key.name, id))
                if packs:
                    record = await in_store_thread(self.queue.archive.find, self.key.name, id)
                if record is None or record.deleted:
                    raise JobError("not_found", f"there is no job {id!r}")
                left = deadline - time.monotonic()
                if not record.is_unfinished or left <= 0 or self.waiters.closing:
                    return record
                if not await self._is_woken(woken, left):
                    deadline = 0  # The loop's coarser clock may ring a moment early.

    async def _is_woken(self, woken: asyncio.Event, seconds: float) -> bool:
        """False once the time is over, or the client has gone."""
        while True:
            with suppress(TimeoutError):
                return await asyncio.wait_for(woken.wait(), min(seconds, HANG_UP_SECONDS))
            if (seconds := seconds - HANG_UP_SECONDS) <= 0 or await self._request.is_disconnected():
                return False

    async def answer(self, id: str, give_up: Callable[[], Awaitable[None]]) -> Any:
        """Waits for the result of a job that only its request knows, and deletes the job. `give_up` may raise."""
        try:
            while (record := await self.record(id, wait=2)).is_unfinished:
                if self.waiters.closing:
                    raise TransientError("interrupted", "the server is stopping; send the request again")
                await give_up()
            if record.status != "succeeded":
                raise as_job_error(record.error)
            return orjson.loads(await self.outcome(record))["result"]
        finally:
            await self.forget(id)

    async def forget(self, id: str) -> None:
        """Stops and deletes a job that only its request knows."""
        with suppress(JobError, RedisError):
            await self.delete(id)

    async def delete(self, id: str) -> None:
        """For a job that is known to be the caller's."""
        while (hidden := await self.run(retention.hide(id))) is None:
            if not await in_store_thread(self.queue.archive.restore_job, self.key.name, id):
                return  # Retention has been quicker, perhaps after a first call whose reply was lost.
        with suppress(JobError):  # It is gone for its owner, and retention does the rest.
            for record in hidden:
                if record.blobs or record.pointer:
                    await in_store_thread(self.queue.delete_files, record)
                await self.run(retention.drop_hidden(hidden))

    async def workers(self) -> list[WorkerInfo]:
        shared = self._workers
        if shared.reading is None or (
            shared.reading.done() and time.monotonic() > shared.began + WORKERS_FRESH_SECONDS
        ):
            shared.reading = asyncio.create_task(self.run(fleet.overview()))
            shared.began = time.monotonic()
        return (await asyncio.shield(shared.reading)).workers

    async def outcome(self, record: JobRecord) -> bytes:
        return await in_store_thread(self.queue.blobs.read, record.pointer) if record.pointer else record.outcome

    async def picture(self, id: str, name: str) -> bytes:
        return await in_store_thread(read_picture, self.queue.blobs, (await self.record(id)).pointer or "", name)

    async def view(self, record: JobRecord) -> bytes:
        """The JSON of `Job`."""
        workers = await self.workers() if record.status == "queued" else []
        return job_json.whole(record, workers, await self.outcome(record))


async def service_for(request: Request) -> Service:
    service: Service = request.app.state.service
    return service.serving(request) if "key" in request.scope.get("state", ()) else service


Served = Annotated[Service, Depends(service_for)]
