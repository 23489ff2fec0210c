"""Wakes the requests that wait for a job."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Waiters:
    def __init__(self) -> None:
        self._events: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self.closing = False

    @contextmanager
    def watch(self, id: str) -> Iterator[asyncio.Event]:
        """The event is set when the job may have ended. Enter before reading the job, or that can be missed."""
        event = asyncio.Event()
        self._events[id].add(event)
        try:
            yield event
        finally:
            self._events[id].remove(event)
            if not self._events[id]:
                del self._events[id]

    def close(self) -> None:
        """Ends every wait, so that the server can stop."""
        self.closing = True
        self.wake(None)

    def wake(self, ids: list[str] | None) -> None:
        """Wakes the requests that wait for these jobs or, with None, all of them."""
        for id in self._events if ids is None else ids:
            for event in self._events.get(id, ()):
                event.set()
