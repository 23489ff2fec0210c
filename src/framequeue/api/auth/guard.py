"""Lets a request in if it has a key, and that key has not used up its rate."""

import threading
import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from framequeue.api.auth.callers import Callers
from framequeue.api.problems import problem, redis_unavailable
from framequeue.schema.errors import JobError
from framequeue.schema.keys import Key
from framequeue.state.errors import RedisError


@dataclass
class Activity:
    """Lets a server that was started on demand know when nobody needs it, and any `serve` rest until somebody does."""

    open_requests: int = 0
    last_seen: float = field(default_factory=time.monotonic)
    requested: threading.Event = field(default_factory=threading.Event)


def _is_open(method: str, path: str) -> bool:
    if method == "PUT":
        return path.startswith("/v1/uploads/")  # Its address carries a signature.
    return method in ("GET", "HEAD") and (path in ("/healthz", "/readyz", "/", "/docs") or path.startswith("/static/"))


class Guard:
    def __init__(self, app: ASGIApp, callers: Callers, activity: Activity, max_rate: float) -> None:
        self._app = app
        self._callers = callers
        self._activity = activity
        self._max_rate = max_rate
        self._spent_until: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if not _is_open(scope["method"], scope["path"]):
            try:
                key = scope.setdefault("state", {})["key"] = await self._callers.identify(scope)
                self._charge(key)
            except (JobError, RedisError) as error:
                refusal = error if isinstance(error, JobError) else redis_unavailable(error)
                return await problem(scope, refusal)(scope, receive, send)
        self._activity.open_requests += 1
        if not self._activity.requested.is_set():
            self._activity.requested.set()
        try:
            return await self._app(scope, receive, send)
        finally:
            self._activity.open_requests -= 1
            self._activity.last_seen = time.monotonic()

    def _charge(self, key: Key) -> None:
        """Each request spends its share of a second, and a key may run one second ahead."""
        rate, now = key.max_rate or self._max_rate, time.monotonic()
        spent_until = max(now, self._spent_until.get(key.name, 0))
        if spent_until >= now + 1:
            raise JobError("too_many_requests", f"this key may send {rate:g} requests a second (max_rate)")
        self._spent_until[key.name] = spent_until + 1 / rate
