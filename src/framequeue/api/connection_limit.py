"""Keeps the connections within the process's descriptors, at the cost of whoever holds the most."""

import asyncio
import resource
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from framequeue.api.problems import problem
from framequeue.schema.errors import TransientError

MOST_DESCRIPTORS = 16_384  # A container may allow a million, which memory would not.
OTHER_DESCRIPTORS = 384  # For Redis, the store, files, and the children of `serve`.
# Of the connections, the share that keys cannot take from those that have not named one yet.
NEWCOMERS_SHARE = 0.25
CLOSED_AT_ONCE = 1 / 64  # Choosing takes a look at every connection.


@cache
def connection_limit() -> int:
    """The first call raises the process's limit on descriptors, as far as that is allowed."""
    soft, hard = (
        MOST_DESCRIPTORS if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, MOST_DESCRIPTORS)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            soft = wanted
    usable = min(soft, MOST_DESCRIPTORS)
    return max(usable - OTHER_DESCRIPTORS, usable // 2)


class CountedConnection(HttpToolsProtocol):
    """A new one is always let in. Past the limit, others are closed for it."""

    active_at = 0.0  # When it was made, began a request, or sent some of a body that is wanted.

    @property
    def key(self) -> str | None:
        """Whose request it is serving. None while it is idle, or has not sent a valid key."""
        key = self.cycle and not self.cycle.response_complete and self.cycle.scope["state"].get("key")
        return key.name if key else None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.active_at = time.monotonic()
        if len(self.connections) > connection_limit():
            _make_room(cast(set[CountedConnection], self.connections), connection_limit())

    def on_message_begin(self) -> None:
        self.active_at = time.monotonic()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        if self.key:
            self.active_at = time.monotonic()
        super().on_body(body)

    def turn_away(self) -> None:
        if self.key and not (self.cycle.response_started or self.transport.is_closing()):
            message = f"the API has {connection_limit()} connections open, and this key has the most of them"
            reply = problem(cast(Any, self.cycle.scope), TransientError("too_many_connections", message))
            headers = b"".join(b"%s: %s\r\n" % pair for pair in (*reply.raw_headers, (b"connection", b"close")))
            self.transport.write(STATUS_LINE[reply.status_code] + headers + b"\r\n" + reply.body)
        if self.cycle:
            self.cycle.disconnected = True  # Nothing more may be written, even before the loop has closed it.
        self.transport.abort()  # `close` would wait for a client that does not read.
        self.connections.discard(self)


def _make_room(connections: set[CountedConnection], limit: int) -> None:
    """Closes those without a key down to their share, and then those of the key with the most: the quietest first."""
    by_key: defaultdict[str | None, list[CountedConnection]] = defaultdict(list)
    for connection in sorted(connections, key=lambda connection: -connection.active_at):
        by_key[connection.key].append(connection)
    keyless = by_key.pop(None, [])
    for _ in range(1 + int(limit * CLOSED_AT_ONCE)):
        crowd = keyless if len(keyless) > limit * NEWCOMERS_SHARE else max(by_key.values(), key=len)
        crowd.pop().turn_away()
