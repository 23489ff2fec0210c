"""The HTTP client behind the command line."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
from pydantic_core import from_json, to_json

from framequeue.jobs.batch import OWNER_HEADER, Action, Batch, BatchRequest, Match, SearchRequest
from framequeue.jobs.errors import JobError, SetupError
from framequeue.jobs.job import Job
from framequeue.jobs.request import Input
from framequeue.jobs.workers import ModelInfo

OUTAGE_PATIENCE_SECONDS = 30


class Location(NamedTuple):
    url: str
    owner_token: str = ""  # Of a local `serve`, for the owner of its data folder.


def _once() -> dict[str, str]:
    """So that sending a request again does not make a second job or batch."""
    return {"Idempotency-Key": secrets.token_hex(16)}


class Client:
    def __init__(self, locate: Callable[[], Location], key: str | None, *, local: bool = False) -> None:
        """`locate` is asked again after a lost connection."""
        self._locate = locate
        self._url, self._owner_token = locate()
        self._reached = False
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A proxy from the environment must not get the pictures that are meant for this machine.
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(120, connect=10), trust_env=not local)

    def submit(self, source: Path | Input, **fields: Any) -> Job:
        """`fields` are those of a job request, less `inputs`."""
        fields = {name: value for name, value in fields.items() if value is not None}
        with ExitStack() as opened:
            if isinstance(source, Path):
                form = {name: value if isinstance(value, str) else to_json(value) for name, value in fields.items()}
                # Only the ending goes, as a hint of the cost: a name need not be text that can be sent.
                name = "file" + source.suffix.encode("ascii", "ignore").decode()
                body = {"data": form, "files": {"file": (name, opened.enter_context(source.open("rb")))}}
            else:
                body = {"json": fields | {"inputs": [source.model_dump(exclude_none=True)]}}
            return Job.model_validate_json(self._send("POST", "/v1/jobs", headers=_once(), **body))

    def job(self, id: str, wait: int = 0) -> Job:
        reply = self._send("GET", f"/v1/jobs/{quote(id, safe='')}", headers={"Prefer": f"wait={wait}"})
        return Job.model_validate_json(reply)

    def cancel(self, id: str) -> Job:
        return Job.model_validate_json(self._send("POST", f"/v1/jobs/{quote(id, safe='')}/cancel"))

    def models(self) -> list[ModelInfo]:
        return [ModelInfo.model_validate(model) for model in from_json(self._send("GET", "/v1/models"))["models"]]

    def upload(self, file: Path) -> str:
        """For a small file. Gives its address."""
        upload = from_json(self._send("POST", "/v1/uploads"))
        try:
            # Not through our own client: the address may be the store's, which must not get the key.
            sent = httpx.put(
                upload["upload_url"], content=file.read_bytes(), timeout=120, trust_env=self._http.trust_env
            )
        except httpx.TransportError as error:
            raise SetupError(f"cannot upload {file}: {error}") from error
        if not sent.is_success:
            raise _refusal(sent)
        return str(upload["url"])

    def start_batch(self, request: BatchRequest) -> Batch:
        reply = self._send("POST", "/v1/batches", headers=_once(), json=request.model_dump(mode="json"))
        return Batch.model_validate_json(reply)

    def batch(self, id: str) -> Batch:
        return Batch.model_validate_json(self._send("GET", f"/v1/batches/{quote(id, safe='')}"))

    def batches(self) -> list[Batch]:
        """The newest."""
        return [Batch.model_validate(batch) for batch in from_json(self._send("GET", "/v1/batches"))["batches"]]

    def steer(self, id: str, action: Action) -> Batch:
        return Batch.model_validate_json(self._send("POST", f"/v1/batches/{quote(id, safe='')}/{action}"))

    def search(self, request: SearchRequest) -> list[Match]:
        """It has no time limit: the model may have to load, and the output may be large."""
        patient = httpx.Timeout(None, connect=10)
        reply = self._send("POST", "/v1/search", json=request.model_dump(exclude_none=True), timeout=patient)
        return [Match.model_validate(match) for match in from_json(reply)["matches"]]

    def _send(self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any) -> bytes:
        """Sits out a restart of the service. One that was never there is an error at once."""
        deadline = None
        while True:
            try:
                headers = (headers or {}) | ({OWNER_HEADER: self._owner_token} if self._owner_token else {})
                response = self._http.request(method, self._url.rstrip("/") + path, headers=headers, **options)
                self._reached = True
                if response.is_success:
                    return response.content
                fault: Exception = _refusal(response)
                if response.status_code not in (502, 503):
                    raise fault
            except (httpx.TransportError, httpx.InvalidURL) as error:
                fault = SetupError(f"cannot reach framequeue at {self._url}: {error}")
            deadline = deadline or time.monotonic() + OUTAGE_PATIENCE_SECONDS
            if not self._reached or time.monotonic() > deadline:
                raise fault
            time.sleep(1)
            self._url, self._owner_token = self._locate()


def _refusal(response: httpx.Response) -> Exception:
    if response.headers.get("content-type") != "application/problem+json":
        return SetupError(f"{response.url.netloc.decode()} answered {response.status_code}, and not as framequeue does")
    problem = response.json()
    return JobError(problem["code"], problem["detail"])
