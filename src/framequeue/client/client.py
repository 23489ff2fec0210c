"""`framequeue.Client`"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote

import httpx
from pydantic_core import from_json, to_json

from framequeue.client import inputs, local
from framequeue.client.connection import Connection, Location, given_location
from framequeue.client.inputs import File, PathName, Source
from framequeue.client.progress import progress_bar
from framequeue.client.results import Item, Succeeded, follow_text
from framequeue.client.webhooks import WebhookEvent, verify_webhook
from framequeue.schema.batch import Action, Batch, Format, Match
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.file_names import named_kind
from framequeue.schema.job import UNFINISHED, Job
from framequeue.schema.request import Input, Priority
from framequeue.schema.workers import ModelInfo
from framequeue.settings import Settings

# Refusals that concern one input. Any other would be the same for them all.
INPUT_FAULTS = ("too_large", "invalid_input", "input_refused", "input_not_found")
LOOK_SECONDS = 2
BATCH_POLL_SECONDS = 0.3
SECRET_SECONDS = 60
# For each job in flight, this many may have ended and wait for a slower one before them.
LOOKAHEAD = 4


class TaskOptions(TypedDict, total=False):
    model: str | None
    params: Mapping[str, Any]
    webhook: str | None
    metadata: Mapping[str, Any]


class JobOptions(TaskOptions, total=False):
    text: str | Sequence[str]  # Inputs, after any others.
    priority: Priority
    ttl: float | None
    hardware: Literal["cpu", "cuda", "neuron"] | None


class BatchOptions(TaskOptions, total=False):
    hardware: Literal["cpu", "cuda", "neuron"] | None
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


class Client:
    """Talks to the service at `url` or FRAMEQUEUE_URL. With neither, it uses the local one or starts it.

    Threads may share a client. A refusal or a failed job raises `JobError`, and a service out of reach `SetupError`.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, data: PathName | None = None) -> None:
        settings = Settings(**_given({"url": url, "key": key, "data": data}))
        self._secret = ("", -math.inf)
        if given := settings.url:
            self._service = Connection(lambda: given_location(given), settings.key)
        else:
            local.dismiss_outdated(settings)
            self._service = Connection(lambda: local.find_or_start(settings), settings.key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    @property
    def location(self) -> Location:
        return self._service.location

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Any route, with the key, the retries and the errors of the other methods. `options` are httpx's."""
        return self._service.request(method, path, **options)

    def models(self) -> list[ModelInfo]:
        return [ModelInfo.model_validate(model) for model in self.request("GET", "/v1/models").json()["models"]]

    # Jobs

    def submit(
        self, task: str, *sources: Source, idempotency_key: str | None = None, **options: Unpack[JobOptions]
    ) -> Job:
        """Returns once the job is safe on the service's disk. A string is a path or an address."""
        return self._submit(task, sources, options, idempotency_key=idempotency_key)

    def run(
        self, task: str, *sources: Source, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Succeeded:
        """Submits a job and waits for it. A timeout or Ctrl-C cancels the job."""
        job = self._submit(task, sources, options)
        with self._canceled_if_left(job):
            job = self.wait(job, timeout=timeout)
        return Succeeded.of(job)

    def stream(self, task: str, *sources: Source, **options: Unpack[JobOptions]) -> Generator[str]:
        """The job's text, piece by piece as it is written. Leaving early cancels the job."""
        job = self._submit(task, sources, options)
        with self._canceled_if_left(job):
            yield from follow_text(self._service, job.id)

    def map(
        self,
        task: str,
        sources: PathName | Iterable[Source],
        *,
        concurrency: int = 32,
        progress: bool = True,
        **options: Unpack[JobOptions],
    ) -> Generator[Item]:
        """A job for each source, or each file of a folder, in their order. One that fails does not stop the rest."""
        if isinstance(sources, str | os.PathLike):
            if not (folder := Path(sources).expanduser()).is_dir():
                raise JobError("input_not_found", f"{sources} is not a folder; give a list, or use a batch")
            sources = list(inputs.media_in(folder))
        total = len(sources) if isinstance(sources, Sized) else None
        left = threading.Event()
        begun: deque[Future[Item]] = deque()
        with progress_bar(task, total, shown=progress) as advance, ThreadPoolExecutor(concurrency) as pool:
            try:
                for source in sources:
                    begun.append(pool.submit(self._map_one, task, source, options, left))
                    begun[-1].add_done_callback(lambda _: advance())
                    while begun and (begun[0].done() or len(begun) >= concurrency * LOOKAHEAD):
                        yield begun.popleft().result()
                while begun:
                    yield begun.popleft().result()
            finally:
                left.set()
                pool.shutdown(cancel_futures=True)

    def job(self, job: str | Job, wait: float = 0) -> Job:
        """As soon as it has ended, or else as it is after `wait` seconds."""
        reply = self.request("GET", _path("jobs", job), headers={"Prefer": f"wait={wait:.3f}"}, timeout=wait + 120)
        return Job.model_validate_json(reply.content)

    def wait(
        self, job: str | Job, *, timeout: float | None = None, watch: Callable[[Job], object] = lambda job: None
    ) -> Job:
        """The job once it has ended, in whatever way. `watch` gets it every two seconds until then."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while isinstance(job, str) or job.status in UNFINISHED:
            job = self.job(job, wait=max(0, min(LOOK_SECONDS, deadline - time.monotonic())))
            if job.status in UNFINISHED:
                if time.monotonic() >= deadline:
                    why = f": {job.waiting}" if job.waiting else ""
                    raise TimeoutError(f"job {job.id} is still {job.status} after {timeout:g} s{why}")
                watch(job)
        return job

    def cancel(self, job: str | Job) -> Job:
        """One that has already ended stays as it is."""
        return Job.model_validate_json(self.request("POST", _path("jobs", job) + "/cancel").content)

    def delete(self, job: str | Job) -> None:
        """Removes the job, its result and the files that came in its request."""
        self.request("DELETE", _path("jobs", job))

    def _submit(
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
            given = [self._prepare(source, opened, idempotency_key) for source in sources] + [
                Input(text=x) for x in texts
            ]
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
            return Job.model_validate_json(self.request("POST", "/v1/jobs", **body).content)

    def _prepare(self, source: Source, opened: ExitStack, idempotency_key: str | None) -> Input | File:
        if isinstance(given := inputs.open_source(source), Input):
            return given
        opened.enter_context(given.content)
        return (given.size in inputs.PRESIGNED_BYTES and inputs.upload(self._service, given, idempotency_key)) or given

    @contextmanager
    def _canceled_if_left(self, job: Job) -> Iterator[None]:
        """For a job whose id the caller never sees."""
        try:
            yield
        except SetupError:
            raise
        except BaseException:
            with suppress(JobError, SetupError):
                self.cancel(job)
            raise

    def _map_one(self, task: str, source: Source, options: JobOptions, left: threading.Event) -> Item:
        try:
            job = self._submit(task, [source], options, wait=LOOK_SECONDS)
        except JobError as error:
            if error.code not in INPUT_FAULTS:
                raise
            return Item(source, None, error)
        while job.status in UNFINISHED:
            job = self.cancel(job) if left.is_set() else self.job(job, wait=LOOK_SECONDS)
        try:
            return Item(source, Succeeded.of(job), None)
        except JobError as error:
            return Item(source, None, error)

    # Batches

    def start_batch(self, source: PathName, *, task: str, out: PathName, **options: Unpack[BatchOptions]) -> Batch:
        """Runs a task over a folder, an S3 prefix or a list of addresses. The batch goes on without this client."""
        fields = {"source": inputs.address(source), "task": task, "out": inputs.address(out), **options}
        if moment := options.get("finish_by"):
            fields["finish_by"] = moment.astimezone()  # One with no zone is on this machine's clock.
        try:
            reply = self.request("POST", "/v1/batches", **_json(fields))
        except JobError as error:
            listed = Path(source)
            is_list = listed.is_file() and named_kind(listed.name) not in ("image", "video")
            if not is_list or error.code not in ("input_refused", "input_not_found"):
                raise
            # The list is on this machine, where the service cannot read it.
            with listed.open("rb") as content:
                if not (uploaded := inputs.upload(self._service, File(content))):
                    raise SetupError(f"cannot upload {listed}; the service needs FRAMEQUEUE_S3_PUBLIC_URL") from None
            fields["source"] = f"{uploaded.url}#{quote(os.fsencode(listed.name))}"
            reply = self.request("POST", "/v1/batches", **_json(fields))
        return Batch.model_validate_json(reply.content)

    def batch(self, batch: str | Batch) -> Batch:
        return Batch.model_validate_json(self.request("GET", _path("batches", batch)).content)

    def batches(self) -> list[Batch]:
        """The 20 newest batches."""
        return [Batch.model_validate(batch) for batch in self.request("GET", "/v1/batches").json()["batches"]]

    def wait_batch(self, batch: str | Batch, *, watch: Callable[[Batch], object] = lambda batch: None) -> Batch:
        """The batch once it has ended or paused, with its output saved. `watch` gets it until then."""
        while not (seen := self.batch(batch)).finished_at and (seen.status != "paused" or seen.saving):
            watch(seen)
            time.sleep(BATCH_POLL_SECONDS)
        return seen

    def steer(self, batch: str | Batch, action: Action) -> Batch:
        return Batch.model_validate_json(self.request("POST", f"{_path('batches', batch)}/{action}").content)

    def search(
        self, out: PathName, text: str | None = None, *, image: "Source | None" = None, limit: int = 10
    ) -> list[Match]:
        """The best matches for a text or a picture in the output of an `embed` batch."""
        if (text is None) == (image is None):
            raise JobError("invalid_request", "give either a text or an image to look for")
        query = Input(text=text) if image is None else inputs.inline(image)
        body = _json({"out": inputs.address(out), "query": query, "limit": limit})
        # No time limit: the model may have to load, and the output may be large.
        reply = self.request("POST", "/v1/search", timeout=httpx.Timeout(None, connect=10), **body)
        return [Match.model_validate(match) for match in from_json(reply.content)["matches"]]

    # Webhooks

    def webhook_secret(self) -> str:
        return str(self.request("GET", "/v1/webhooks/secret").json()["secret"])

    def verify_webhook(self, body: bytes | str, headers: Mapping[str, str]) -> WebhookEvent:
        """The event in a delivery's raw body. Raises `JobError` unless this service has just signed it."""
        secret, stale_at = self._secret
        if time.monotonic() > stale_at:  # It may have been rotated.
            self._secret = (secret := self.webhook_secret(), time.monotonic() + SECRET_SECONDS)
        event = verify_webhook(body, headers, secret)
        if event.type == "job.succeeded" and isinstance(event.data, Job) and event.data.result is None:
            event.data = self.job(event.data)  # A large result does not come with the event.
        return event
