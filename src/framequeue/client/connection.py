"""Requests to one service, sent again while it restarts or asks for patience."""

import random
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import SecretStr

from framequeue.client.blocking import Result, finish
from framequeue.schema.batch import OWNER_HEADER
from framequeue.schema.errors import JobError, SetupError, TransientError

OUTAGE_PATIENCE_SECONDS = 30
BUSY_PATIENCE_SECONDS = 600
TIMEOUT = httpx.Timeout(120, connect=10)
LIMITS = httpx.Limits(max_connections=None)
PASSING_STATUSES = (429, 502, 503, 504)

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


class Location(NamedTuple):
    url: str
    owner_token: str = ""  # Of a local `serve`, for the owner of its data folder.


def given_location(url: str) -> Location:
    url = url.strip()
    return Location(url if "://" in url else f"http://{url}")


class BaseConnection(ABC, Generic[Http]):
    """A subclass says how to wait: by blocking its thread, or in an event loop."""

    def __init__(self, locate: Callable[[], Location], key: SecretStr | None, *, patient: bool = True) -> None:
        """`locate` is asked again after a lost connection. Unless it is `patient`, it never waits to try again."""
        self._locate = locate
        self._patient = patient
        self._reached = False
        secret = key.get_secret_value().strip() if key else ""
        if not secret.isprintable():
            raise SetupError("the key has a line break or a control character in it; copy it again")
        self._authorization = {"Authorization": f"Bearer {secret}".encode()} if secret else {}

    @abstractmethod
    def _make_http(self, *, trust_env: bool) -> Http: ...

    @abstractmethod
    async def exchange(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        """One try. With `stream`, a successful reply is left unread."""

    @abstractmethod
    def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent]:
        """Reads a streamed reply, and closes it."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call_blocking(self, work: Callable[..., Result], *arguments: object) -> Result:
        """For work that would hold up an event loop, such as reading a file."""

    def _open(self) -> None:
        self.location = self._locate()
        # A proxy from the environment must not get the pictures that are meant for this machine.
        local = urlsplit(self.location.url).hostname in ("localhost", "127.0.0.1", "::1")
        # It has no key of its own, so that it can also talk to the store.
        self.http: Http = self._make_http(trust_env=not local)

    async def send(
        self, method: str, path: str, *, headers: dict[str, str] | None = None, stream: bool = False, **options: Any
    ) -> httpx.Response:
        """Sits out a restart of the service. One that was never there is an error at once."""
        # So that sending a request again does not make a second job or batch.
        given = ({"Idempotency-Key": secrets.token_hex(16)} if method == "POST" else {}) | (headers or {})
        away_since = busy_since = None
        while True:
            url, owner_token = self.location
            sent: dict[str, Any] = given | self._authorization | ({OWNER_HEADER: owner_token} if owner_token else {})
            status, pause = None, 1.0
            try:
                request = self.http.build_request(method, url.rstrip("/") + path, headers=sent, **options)
                response = await self.exchange(request, stream=stream)
                self._reached = True
                if response.is_success:
                    return response
                status, fault = response.status_code, _refusal(response)
                if status not in PASSING_STATUSES:
                    raise fault
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, int(asked))
            except (httpx.TransportError, httpx.InvalidURL) as error:
                reason = str(error) or type(error).__name__
                fault = SetupError(f"cannot reach framequeue at {url}: {reason}; check the address, and that it runs")
            if status == 429:
                away_since, busy_since = None, busy_since or time.monotonic()
                deadline = busy_since + BUSY_PATIENCE_SECONDS
            else:
                away_since = away_since or time.monotonic()
                deadline = away_since + OUTAGE_PATIENCE_SECONDS
            if time.monotonic() + pause > deadline:
                raise fault
            if status is None:
                self.location = await self.call_blocking(self._locate)
                if self.location != (url, owner_token):  # A local service that had left is back, on another port.
                    continue
            if not (self._patient and self._reached):
                raise fault
            await self.sleep(pause * random.uniform(1, 1.25))  # Clients that were refused together come back apart.


class Connection(BaseConnection[httpx.Client]):
    """Blocks its thread."""

    def __init__(self, locate: Callable[[], Location], key: SecretStr | None, *, patient: bool = True) -> None:
        super().__init__(locate, key, patient=patient)
        self._open()

    def _make_http(self, *, trust_env: bool) -> httpx.Client:
        return httpx.Client(timeout=TIMEOUT, limits=LIMITS, trust_env=trust_env)

    def close(self) -> None:
        self.http.close()

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        return finish(self.send(method, path, **options))

    async def exchange(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        response = self.http.send(request, stream=stream)
        if not response.is_success:
            response.read()
        return response

    async def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent]:
        with closing(response):
            for event in EventSource(response).iter_sse():
                yield event

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call_blocking(self, work: Callable[..., Result], *arguments: object) -> Result:
        return work(*arguments)


def _refusal(response: httpx.Response) -> Exception:
    if response.headers.get("content-type") != "application/problem+json":
        host = response.url.netloc.decode()
        return SetupError(f"{host} answered {response.status_code}, and not as framequeue does; check the address")
    problem = response.json()
    detail = problem["detail"]
    if response.status_code == 401:  # The service's own advice is for those who write the header themselves.
        detail = detail.partition("; ")[0] + "; give a valid one with --key or FRAMEQUEUE_KEY"
    return (TransientError if response.status_code in PASSING_STATUSES else JobError)(problem["code"], detail)
