"""Who may call: holders of the key or, with no key, this machine's own programs."""

import ipaddress
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from framequeue.api.problems import problem
from framequeue.jobs.errors import JobError

HEALTH_CHECKS = ("/healthz", "/readyz")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


@dataclass
class Activity:
    """Lets a server that was started on demand know when nobody needs it."""

    open_requests: int = 0
    last_seen: float = field(default_factory=time.monotonic)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, activity: Activity) -> None:
        self._app = app
        self._key = key
        self._activity = activity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await problem(scope, refusal)(scope, receive, send)
        self._activity.open_requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._activity.open_requests -= 1
            self._activity.last_seen = time.monotonic()

    def _refusal(self, scope: Scope) -> JobError | None:
        headers = Headers(scope=scope)
        if self._key is None:
            return _keyless_refusal(headers)
        # An upload's address carries its own signature.
        if scope["path"] in HEALTH_CHECKS or (scope["method"] == "PUT" and scope["path"].startswith("/v1/uploads/")):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode()):
            return None
        return JobError("unauthorized", "send this service's key as `Authorization: Bearer KEY`")


def _keyless_refusal(headers: Headers) -> JobError | None:
    """A web page can reach loopback too: by its own name rebound to it (Host), or by posting across (Origin)."""
    host = headers.get("host", "")
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    if not is_loopback(name):
        return JobError("forbidden", f"the Host {host!r} is not this machine; set FRAMEQUEUE_KEY to serve others")
    if (origin := headers.get("origin")) not in (None, f"http://{host}"):
        return JobError("forbidden", f"pages from the Origin {origin!r} may not use a service that has no key")
    return None
