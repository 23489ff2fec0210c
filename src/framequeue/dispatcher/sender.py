"""Sends the webhooks that are due, to each receiver as fast as it takes them."""

import asyncio
import logging
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from redis import RedisError

from framequeue.dispatcher.posting import Poster, event_body
from framequeue.jobs.errors import JobError, PassingError
from framequeue.jobs.webhooks import Try
from framequeue.pulse import Pulse
from framequeue.settings import Settings
from framequeue.store.records import key_of
from framequeue.store.webhooks import Due, Tried
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup

log = logging.getLogger(__name__)

AT_ONCE = 768  # Under the usual limit of 1,024 open files.
FIRST_WINDOW, WIDEST_WINDOW = 4, 32
UNANSWERED_BEFORE_REST = 4
LARGEST_RESULT = 64 * 1024  # Many web frameworks refuse a body of 100 kB.
POLL_SECONDS, FORGOTTEN_AFTER_SECONDS, STOP_PATIENCE_SECONDS = 0.25, 60, 3


@dataclass
class Window:
    """How many requests a receiver may have open: one more for each that it takes, and half at each failure."""

    size: int = FIRST_WINDOW
    open: int = 0
    unanswered: int = 0  # In a row.
    last_used: float = 0

    def note(self, tried: Tried) -> None:
        self.open -= 1
        self.last_used = time.monotonic()
        self.unanswered = self.unanswered + 1 if tried.outcome == "unanswered" else 0
        self.size = min(self.size + 1, WIDEST_WINDOW) if tried.outcome == "delivered" else max(self.size // 2, 1)


class Sender:
    def __init__(self, settings: Settings, queue: Queue, stopping: threading.Event) -> None:
        self._settings = settings
        self._queue = queue
        self._stopping = stopping
        self._pulse = Pulse(settings, "webhooks")
        self._windows: dict[bytes, Window] = {}
        self._open_by_key: Counter[str] = Counter()
        self._sending: set[asyncio.Task[None]] = set()
        self._tried: list[Tried] = []
        self._woken = asyncio.Event()
        self._redis_thread = ThreadPoolExecutor(1)  # Of its own, since the shared ones wait on receivers' name servers.

    def run(self) -> None:
        asyncio.run(self._run())

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(AT_ONCE))
        listening = (self._stopping, "fq:deliveries", lambda _: loop.call_soon_threadsafe(self._woken.set))
        (threads := ThreadGroup(self._stopping.set)).start(self._queue.records.listen_until, *listening)
        self._poster = Poster(self._settings)
        while not self._stopping.is_set():
            self._woken.clear()
            await self._exchange(max(1, AT_ONCE - len(self._sending)))  # One more, for a key that has none open.
            with suppress(TimeoutError):  # Nothing announces that a back-off is over.
                await asyncio.wait_for(self._woken.wait(), POLL_SECONDS if self._windows else self._queue.rest_seconds)
        if self._sending:
            await asyncio.wait(self._sending, timeout=STOP_PATIENCE_SECONDS)
        for sending in self._sending:
            sending.cancel()  # Its lease brings it back.
        await self._exchange(room=0)
        await self._poster.close()
        threads.raise_fault()

    async def _exchange(self, room: int) -> None:
        lately = time.monotonic() - FORGOTTEN_AFTER_SECONDS
        self._windows = {name: x for name, x in self._windows.items() if x.open or x.last_used > lately}
        rooms = {name: max(0, window.size - window.open) for name, window in self._windows.items()}
        tried, self._tried = self._tried, []
        lease = self._settings.webhook_timeout + self._settings.lease_seconds
        arguments = (tried, room, +self._open_by_key, rooms, FIRST_WINDOW, lease, self._settings.webhook_retry_seconds)
        try:
            taken = await asyncio.wrap_future(self._redis_thread.submit(self._queue.webhooks.exchange, *arguments))
        except RedisError:
            self._tried += tried
            await asyncio.sleep(POLL_SECONDS)
            return
        self._pulse.beat()
        for due in taken:
            self._windows.setdefault(due.receiver, Window()).open += 1
            self._open_by_key[key_of(due.record)] += 1
            self._sending.add(sending := asyncio.create_task(self._send(due)))
            sending.add_done_callback(self._sending.discard)

    async def _send(self, due: Due) -> None:
        try:
            tried = await self._try(due)
        except Exception as error:  # The fault is ours, and only its kind is safe to show.
            is_final = isinstance(error, JobError) and error.code == "not_found"
            log.warning("%s could not be sent: %r", due.id, error)
            cause = str(error) if is_final or isinstance(error, PassingError) else "the dispatcher failed; see its log"
            entry = Try(at=datetime.now(UTC), seconds=0, error=cause)
            tried = Tried(due, "hopeless" if is_final else "rejected", entry, self._poster.delay(due))
        window = self._windows[due.receiver]
        window.note(tried)
        self._open_by_key[key_of(due.record)] -= 1
        if window.unanswered >= UNANSWERED_BEFORE_REST:
            # It is down. One probe now and then finds its return, and the others keep their short back-offs.
            tried = tried._replace(rest=self._settings.retry_seconds * min(window.unanswered / 8, 4))
        self._tried.append(tried)
        self._woken.set()

    async def _try(self, due: Due) -> Tried:
        key, job = key_of(due.record), due.job
        if job is None and "batch" not in due.record:
            job = await asyncio.to_thread(self._queue.jobs.stored, key, due.record["subject"].decode())
        if not due.secrets:
            due = due._replace(secrets=await asyncio.to_thread(self._queue.webhooks.secrets, key))
        outcome = await asyncio.to_thread(self._read_if_small, job["pointer"]) if job and "pointer" in job else None
        return await self._poster.post(due, event_body(due, job, outcome))

    def _read_if_small(self, pointer: bytes) -> bytes | None:
        outcome = self._queue.blobs.read(pointer.decode(), LARGEST_RESULT + 1)
        return outcome if len(outcome) <= LARGEST_RESULT else None
