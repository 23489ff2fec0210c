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

from framequeue.dispatcher.webhooks.signed_request import Poster, event_body
from framequeue.liveness import LivenessFile
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.webhooks import Try
from framequeue.settings import Settings
from framequeue.state.encoding import new_token
from framequeue.state.errors import RedisError
from framequeue.state.webhooks import DueDelivery, SenderRoom, Tried, exchange, signing_secrets
from framequeue.tasks.queue import Queue

log = logging.getLogger(__name__)

AT_ONCE = 768  # Under the usual limit of 1,024 open files.
FIRST_LIMIT, HIGHEST_LIMIT = 4, 32
UNANSWERED_BEFORE_REST = 4
LARGEST_RESULT = 64 * 1024  # Many web frameworks refuse a body of 100 kB.
POLL_SECONDS, FORGOTTEN_AFTER_SECONDS, STOP_PATIENCE_SECONDS = 0.25, 60, 3


@dataclass
class ReceiverLimit:
    """How many requests a receiver may have open: one more for each that it takes, and half at each failure."""

    size: int = FIRST_LIMIT
    open: int = 0
    unanswered: int = 0  # In a row.
    last_used: float = 0

    def note(self, tried: Tried) -> None:
        self.open -= 1
        self.last_used = time.monotonic()
        self.unanswered = self.unanswered + 1 if tried.outcome == "unanswered" else 0
        self.size = min(self.size + 1, HIGHEST_LIMIT) if tried.outcome == "delivered" else max(self.size // 2, 1)


class Sender:
    def __init__(self, settings: Settings, queue: Queue, stopping: threading.Event) -> None:
        self._settings = settings
        self._queue = queue
        self._stopping = stopping
        self._liveness = LivenessFile(settings, "webhooks")
        self._limits: dict[str, ReceiverLimit] = {}
        self._open_by_key: Counter[str] = Counter()
        self._sending: set[asyncio.Task[None]] = set()
        self._tried: list[Tried] = []
        self._woken = asyncio.Event()
        self._name, self._token = new_token(), new_token()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(AT_ONCE))  # For slow name servers.
        self._poster = Poster(self._settings)
        while not self._stopping.is_set():
            self._woken.clear()
            await self._exchange(max(1, AT_ONCE - len(self._sending)))  # One more, for a key that has none open.
            with suppress(TimeoutError):  # Nothing announces that a back-off is over.
                await asyncio.wait_for(self._woken.wait(), POLL_SECONDS if self._limits else self._queue.rest_seconds)
        if self._sending:
            await asyncio.wait(self._sending, timeout=STOP_PATIENCE_SECONDS)
        for sending in self._sending:
            sending.cancel()  # Its lease brings it back.
        await self._exchange(room=0)
        await self._poster.close()

    async def _exchange(self, room: int) -> None:
        lately = time.monotonic() - FORGOTTEN_AFTER_SECONDS
        self._limits = {name: x for name, x in self._limits.items() if x.open or x.last_used > lately}
        rooms = {name: max(0, limit.size - limit.open) for name, limit in self._limits.items()}
        tried, self._tried = self._tried, []
        lease = self._settings.webhook_timeout + self._settings.lease_seconds
        limits, patience = (
            SenderRoom(room, dict(+self._open_by_key), rooms, FIRST_LIMIT),
            self._settings.webhook_retry_seconds,
        )
        try:
            taken = await self._queue.state.run_async(exchange(self._name, self._token, tried, limits, lease, patience))
        except RedisError:
            self._tried += tried
            await asyncio.sleep(POLL_SECONDS)
            return
        self._token = new_token()
        self._liveness.beat()
        for due in taken:
            self._limits.setdefault(due.receiver, ReceiverLimit()).open += 1
            self._open_by_key[due.key] += 1
            self._sending.add(sending := asyncio.create_task(self._send(due)))
            sending.add_done_callback(self._sending.discard)

    async def _send(self, due: DueDelivery) -> None:
        try:
            tried = await self._try(due)
        except Exception as error:  # The fault is ours, and only its kind is safe to show.
            is_final = isinstance(error, JobError) and error.code == "not_found"
            log.warning("%s could not be sent: %r", due.id, error)
            cause = (
                str(error) if is_final or isinstance(error, TransientError) else "the dispatcher failed; see its log"
            )
            entry = Try(at=datetime.now(UTC), seconds=0, error=cause)
            tried = Tried(due, "hopeless" if is_final else "rejected", entry, self._poster.delay(due))
        limit = self._limits[due.receiver]
        limit.note(tried)
        self._open_by_key[due.key] -= 1
        if limit.unanswered >= UNANSWERED_BEFORE_REST:
            # It is down. One probe now and then finds its return, and the others keep their short back-offs.
            tried = tried._replace(rest=self._settings.retry_seconds * min(limit.unanswered / 8, 4))
        self._tried.append(tried)
        self._woken.set()

    async def _try(self, due: DueDelivery) -> Tried:
        job = due.job
        if not (job or due.batch):
            job = await asyncio.to_thread(self._queue.archive.find, due.key, due.subject)
        due.secrets = due.secrets or await self._queue.state.run_async(signing_secrets(due.key))
        outcome = await asyncio.to_thread(self._read_if_small, job.pointer) if job and job.pointer else None
        return await self._poster.post(due, event_body(due, job, outcome))

    def _read_if_small(self, pointer: str) -> bytes | None:
        outcome = self._queue.blobs.read(pointer, LARGEST_RESULT + 1)
        return outcome if len(outcome) <= LARGEST_RESULT else None
