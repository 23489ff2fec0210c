"""Wakes the requests that wait for a job. One subscription serves them all."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from framequeue.store.records import Records


class Waiters:
    def __init__(self, records: Records) -> None:
        self._records = records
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
        self._wake(None)

    def _wake(self, ids: list[str] | None) -> None:
        for id in self._events if ids is None else ids:
            for event in self._events.get(id, ()):
                event.set()

    def listen_until(self, stop: threading.Event, loop: asyncio.AbstractEventLoop) -> None:
        self._records.listen_until(
            stop, "fq:finished", lambda ids: self._events and loop.call_soon_threadsafe(self._wake, ids)
        )
