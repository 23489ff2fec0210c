"""What `Client` and `AsyncClient` do, as coroutines that wait only through their connection."""

import math
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import httpx
from pydantic_core import from_json, to_json

from framequeue.client import inputs
from framequeue.client.connection import BaseConnection
from framequeue.client.inputs import File, PathName, Source
from framequeue.client.results import Item, Succeeded, follow_text
from framequeue.client.webhooks import WebhookEvent, verify_webhook
from framequeue.schema.batch import Action, Batch, Format, Match
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.file_names import named_kind
from framequeue.schema.job import UNFINISHED, Job
from framequeue.schema.request import Input, Priority
from framequeue.schema.workers import Hardware, ModelInfo
from framequeue.settings import Settings

# Refusals that concern one input. Any other would be the same for them all.
INPUT_FAULTS = ("too_large", "invalid_input", "input_refused", "input_not_found")
LOOK_SECONDS = 2
BATCH_POLL_SECONDS = 0.3
SECRET_SECONDS = 60


class TaskOptions(TypedDict, total=False):
    model: str | None
    hardware: Hardware | None
    params: Mapping[str, Any]
    webhook: str | None
    metadata: Mapping[str, Any]


class JobOptions(TaskOptions, total=False):
    text: str | Sequence[str]  # Inputs, after any others.
    priority: Priority
    ttl: float | None


class BatchOptions(TaskOptions, total=False):
    format: Format
    include: Sequence[str]
    exclude: Sequence[str]
    column: str | None
    finish_by: datetime | None
    overwrite: bool
    prune: bool
    force: bool
    dry_run: bool


def _path(kind: str, named: str | Job | Batch) -> str:
    return f"/v1/{kind}/{quote(named if isinstance(named, str) else named.id, safe='')}"


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _json(fields: Mapping[str, Any], headers: Mapping[str, str] = {}) -> dict[str, Any]:
    """Unlike httpx's own `json`, this takes paths, times and pydantic models."""
    return {"content": to_json(_given(fields)), "headers": {"Content-Type": "application/json", **headers}}


def client_settings(url: str | None, key: str | None, data: PathName | None) -> Settings:
    return Settings(**_given({"url": url, "key": key, "data": data}))


async def _show(watch: Callable[[Any], object], seen: Job | Batch) -> None:
    if isinstance(showing := watch(seen), Coroutine):
        await showing


class Operations:
    def __init__(self, service: BaseConnection[Any]) -> None:
        self._service = service
        self._secret = ("", -math.inf)

    async def request(self, /, method: str, path: str, **options: Any) -> httpx.Response:
        """Any route, with the key, the retries and the errors of the other methods. `options` are httpx's."""
        return await self._service.send(method, path, **options)

    async def models(self) -> list[ModelInfo]:
        reply = await self.request("GET", "/v1/models")
        return [ModelInfo.model_validate(model) for model in reply.json()["models"]]

    # Jobs

    async def submit(
        self, task: str, *sources: Source, idempotency_key: str | None = None, **options: Unpack[JobOptions]
    ) -> Job:
        """Returns once the job is safe on the service's disk. A string is a path or an address."""
        return await self._submit(task, sources, options, idempotency_key=idempotency_key)

    async def run(
        self, task: str, *sources: Source, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Succeeded:
        """Submits a job and waits for it. A timeout or Ctrl-C cancels the job."""
        job = await self._submit_unseen(task, sources, options)
        try:
            job = await self.wait(job, timeout=timeout)
        except BaseException as cause:
            await self._abandon(job, cause)
            raise
        return Succeeded.of(job)

    async def stream(self, task: str, *sources: Source, **options: Unpack[JobOptions]) -> AsyncGenerator[str]:
        """The job's text, piece by piece as it is written. Leaving early cancels the job."""
        job = await self._submit_unseen(task, sources, options)
        try:
            async with aclosing(follow_text(self._service, job.id)) as pieces:
                async for piece in pieces:
                    yield piece
        except BaseException as cause:
            await self._abandon(job, cause)
            raise

    async def job(self, job: str | Job, wait: float = 0) -> Job:
        """As soon as it has ended, or else as it is after `wait` seconds."""
        reply = await self.request(
            "GET", _path("jobs", job), headers={"Prefer": f"wait={wait:.3f}"}, timeout=wait + 120
        )
        return Job.model_validate_json(reply.content)

    async def wait(
        self, job: str | Job, *, timeout: float | None = None, watch: Callable[[Job], object] = lambda job: None
    ) -> Job:
        """The job once it has ended, in whatever way. `watch` gets it every two seconds until then."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while isinstance(job, str) or job.status in UNFINISHED:
            job = await self.job(job, wait=max(0, min(LOOK_SECONDS, deadline - time.monotonic())))
            if job.status in UNFINISHED:
                if time.monotonic() >= deadline:
                    why = f": {job.waiting}" if job.waiting else ""
                    raise TimeoutError(f"job {job.id} is still {job.status} after {timeout:g} s{why}")
                await _show(watch, job)
        return job

    async def cancel(self, job: str | Job) -> Job:
        """One that has already ended stays as it is."""
        reply = await self.request("POST", _path("jobs", job) + "/cancel")
        return Job.model_validate_json(reply.content)

    async def delete(self, job: str | Job) -> None:
        """Removes the job, its result and the files that came in its request."""
        await self.request("DELETE", _path("jobs", job))

    async def _submit(
        self,
        task: str,
        sources: Sequence[Source],
        options: JobOptions,
        *,
        idempotency_key: str | None = None,
        wait: float = 0,
    ) -> Job:
        fields = _given({"task": task, **options})
        texts = [fields.pop("text")] if isinstance(fields.get("text"), str) else fields.pop("text", ())
        headers = {"Prefer": f"wait={wait}"} | ({"Idempotency-Key": idempotency_key} if idempotency_key else {})
        with ExitStack() as opened:
            given = [await self._prepare(source, opened, idempotency_key) for source in sources]
            given += [Input(text=x) for x in texts]
            if any(isinstance(x, File) for x in given):
                if len(sources) == 1 and isinstance(sources[0], str | os.PathLike):
                    name = Path(sources[0]).name.encode(errors="replace").decode()
                    fields.setdefault("metadata", {"source": name})  # For a webhook's receiver and the dashboard.
                form = [(name, (None, x if isinstance(x, str) else to_json(x))) for name, x in fields.items()]
                files = [
                    ("file", (f"file{x.ending}", x.content)) if isinstance(x, File) else ("inputs", (None, to_json(x)))
                    for x in given
                ]
                body = {"files": form + files, "headers": headers}
            else:
                body = _json(fields | {"inputs": given}, headers)
            reply = await self.request("POST", "/v1/jobs", **body)
            return Job.model_validate_json(reply.content)

    async def _prepare(self, source: Source, opened: ExitStack, idempotency_key: str | None) -> Input | File:
        if isinstance(given := await self._service.call_blocking(inputs.open_source, source), Input):
            return given
        opened.enter_context(given.content)
        if given.size in inputs.PRESIGNED_BYTES:
            return await inputs.upload(self._service, given, idempotency_key) or given
        return given

    async def _submit_unseen(self, task: str, sources: Sequence[Source], options: JobOptions, wait: float = 0) -> Job:
        """For a job whose id the caller never sees, and which must be canceled if they leave."""
        return await self._submit(task, sources, options, wait=wait)

    async def _abandon(self, job: Job, cause: BaseException) -> None:
        if not isinstance(cause, SetupError):
            with suppress(JobError, SetupError):
                await self.cancel(job)

    async def _item(
        self, task: str, source: Source, options: JobOptions, has_left: Callable[[], bool] = lambda: False
    ) -> Item:
        """One input of `map`."""
        try:
            job = await self._submit_unseen(task, [source], options, LOOK_SECONDS)
        except JobError as error:
            if error.code not in INPUT_FAULTS:
                raise
            return Item(source, None, error)
        try:
            while job.status in UNFINISHED:
                job = await (self.cancel(job) if has_left() else self.job(job, wait=LOOK_SECONDS))
        except BaseException as cause:
            await self._abandon(job, cause)
            raise
        try:
            return Item(source, Succeeded.of(job), None)
        except JobError as error:
            return Item(source, None, error)

    # Batches

    async def start_batch(
        self, source: PathName, *, task: str, out: PathName, **options: Unpack[BatchOptions]
    ) -> Batch:
        """Runs a task over a folder, an S3 prefix or a list of addresses. The batch goes on without this client."""
        fields = {"source": inputs.address(source), "task": task, "out": inputs.address(out), **options}
        if moment := options.get("finish_by"):
            fields["finish_by"] = moment.astimezone()  # One with no zone is on this machine's clock.
        try:
            reply = await self.request("POST", "/v1/batches", **_json(fields))
        except JobError as error:
            listed = Path(source)
            is_list = listed.is_file() and named_kind(listed.name) not in ("image", "video")
            if not is_list or error.code not in ("input_refused", "input_not_found"):
                raise
            # The list is on this machine, where the service cannot read it.
            with listed.open("rb") as content:
                if not (uploaded := await inputs.upload(self._service, File(content))):
                    raise SetupError(f"cannot upload {listed}; the service needs FRAMEQUEUE_S3_PUBLIC_URL") from None
            fields["source"] = f"{uploaded.url}#{quote(os.fsencode(listed.name))}"
            reply = await self.request("POST", "/v1/batches", **_json(fields))
        return Batch.model_validate_json(reply.content)

    async def batch(self, batch: str | Batch) -> Batch:
        reply = await self.request("GET", _path("batches", batch))
        return Batch.model_validate_json(reply.content)

    async def batches(self) -> list[Batch]:
        """The 20 newest batches."""
        reply = await self.request("GET", "/v1/batches")
        return [Batch.model_validate(batch) for batch in reply.json()["batches"]]

    async def wait_batch(self, batch: str | Batch, *, watch: Callable[[Batch], object] = lambda batch: None) -> Batch:
        """The batch once it has ended or paused, with its output saved. `watch` gets it until then."""
        while not (seen := await self.batch(batch)).finished_at and (seen.status != "paused" or seen.saving):
            await _show(watch, seen)
            await self._service.sleep(BATCH_POLL_SECONDS)
        return seen

    async def steer(self, batch: str | Batch, action: Action) -> Batch:
        reply = await self.request("POST", f"{_path('batches', batch)}/{action}")
        return Batch.model_validate_json(reply.content)

    async def search(
        self, out: PathName, text: str | None = None, *, image: "Source | None" = None, limit: int = 10
    ) -> list[Match]:
        """The best matches for a text or a picture in the output of an `embed` batch."""
        if (text is None) == (image is None):
            raise JobError("invalid_request", "give either a text or an image to look for")
        query = Input(text=text) if image is None else await self._service.call_blocking(inputs.inline, image)
        body = _json({"out": inputs.address(out), "query": query, "limit": limit})
        # No time limit: the model may have to load, and the output may be large.
        reply = await self.request("POST", "/v1/search", timeout=httpx.Timeout(None, connect=10), **body)
        return [Match.model_validate(match) for match in from_json(reply.content)["matches"]]

    # Webhooks

    async def webhook_secret(self) -> str:
        reply = await self.request("GET", "/v1/webhooks/secret")
        return str(reply.json()["secret"])

    async def verify_webhook(self, body: bytes | str, headers: Mapping[str, str]) -> WebhookEvent:
        """The event in a delivery's raw body. Raises `JobError` unless this service has just signed it."""
        secret, stale_at = self._secret
        if time.monotonic() > stale_at:  # It may have been rotated.
            self._secret = (secret := await self.webhook_secret(), time.monotonic() + SECRET_SECONDS)
        event = verify_webhook(body, headers, secret)
        if event.type == "job.succeeded" and isinstance(event.data, Job) and event.data.result is None:
            event.data = await self.job(event.data)  # A large result does not come with the event.
        return event
