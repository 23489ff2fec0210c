"""Requests to one service, sent again while it restarts or asks for patience."""

import random
import secrets
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
from httpx_sse import EventSource
from pydantic import SecretStr

from framequeue.schema.batch import OWNER_HEADER
from framequeue.schema.errors import JobError, SetupError

OUTAGE_PATIENCE_SECONDS = 30
BUSY_PATIENCE_SECONDS = 600
TIMEOUT = httpx.Timeout(120, connect=10)


class Location(NamedTuple):
    url: str
    owner_token: str = ""  # Of a local `serve`, for the owner of its data folder.


def given_location(url: str) -> Location:
    url = url.strip()
    return Location(url if "://" in url else f"http://{url}")


class Connection:
    def __init__(self, locate: Callable[[], Location], key: SecretStr | None, *, patient: bool = True) -> None:
        """`locate` is asked again after a lost connection."""
        self._locate = locate
        self.location = locate()
        self._patient = patient
        self._reached = False
        secret = key.get_secret_value().strip() if key else ""
        if not secret.isprintable():
            raise SetupError("the key has a line break or a control character in it; copy it again")
        self._authorization = {"Authorization": f"Bearer {secret}".encode()} if secret else {}
        # A proxy from the environment must not get the pictures that are meant for this machine.
        local = urlsplit(self.location.url).hostname in ("localhost", "127.0.0.1", "::1")
        # It has no key of its own, so that it can also talk to the store.
        self.http = httpx.Client(timeout=TIMEOUT, limits=httpx.Limits(max_connections=None), trust_env=not local)

    def close(self) -> None:
        self.http.close()

    def request(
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
                response = self.http.send(request, stream=stream)
                self._reached = True
                if response.is_success:
                    return response
                response.read()
                status, fault = response.status_code, _refusal(response)
                if status not in (429, 502, 503, 504):
                    raise fault
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, int(asked))
            except (httpx.TransportError, httpx.InvalidURL) as error:
                fault = SetupError(f"cannot reach framequeue at {url}: {error}; check the address, and that it runs")
            if status == 429:
                away_since, busy_since = None, busy_since or time.monotonic()
                deadline = busy_since + BUSY_PATIENCE_SECONDS
            else:
                away_since = away_since or time.monotonic()
                deadline = away_since + OUTAGE_PATIENCE_SECONDS
            if not self._patient or time.monotonic() + pause > deadline:
                raise fault
            if status is None and self._moved():  # A local service that had left is back, on another port.
                continue
            if not self._reached:
                raise fault
            time.sleep(pause * random.uniform(1, 1.25))  # Clients that were refused together come back apart.

    def _moved(self) -> bool:
        before, self.location = self.location, self._locate()
        return self.location != before

    def events(self, path: str) -> Generator[tuple[str, str]]:
        """The names and data of server-sent events, until the stream ends or breaks."""
        with closing(self.request("GET", path, stream=True)) as response, suppress(httpx.TransportError):
            yield from ((event.event, event.data) for event in EventSource(response).iter_sse() if event.data)


def _refusal(response: httpx.Response) -> Exception:
    if response.headers.get("content-type") != "application/problem+json":
        host = response.url.netloc.decode()
        return SetupError(f"{host} answered {response.status_code}, and not as framequeue does; check the address")
    problem = response.json()
    detail = problem["detail"]
    if response.status_code == 401:  # The service's own advice is for those who write the header themselves.
        detail = detail.partition("; ")[0] + "; give a valid one with --key or FRAMEQUEUE_KEY"
    return JobError(problem["code"], detail)
