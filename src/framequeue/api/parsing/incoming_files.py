"""The files that come with one request: streamed into the store, and removed again if no job takes them."""

import asyncio
import binascii
import hashlib
import logging
import re
import string
from collections.abc import Awaitable, Callable
from io import BytesIO
from urllib.parse import unquote_to_bytes

import pybase64
from fastapi import Request

from framequeue.api.thread_pools import in_store_thread
from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.schema.request import MAX_FRAMES
from framequeue.state.errors import RedisError, too_many_bytes
from framequeue.state.quota import SLOWEST_REQUEST_SECONDS, Quota, release
from framequeue.storage.blobs import Blobs
from framequeue.storage.driver import check_size
from framequeue.tasks.queue import Queue
from framequeue.tasks.submission import StoredFile

log = logging.getLogger(__name__)

REMOVAL_PATIENCE_SECONDS = 1
# The least step in which a request's bytes are set aside. One with fewer is judged only by the write that submits it.
RESERVATION_STEP_BYTES = 8 * 2**20
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")

_removals: set[asyncio.Task[None]] = set()  # The event loop keeps no task alive.


async def read_body(request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    declared = int(request.headers.get("content-length", 0))
    if declared <= limit:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    if max(size, declared) > limit:
        raise JobError("too_large", f"this body may take {limit} bytes; send large files in a form or by /v1/uploads")
    return b"".join(chunks)


def percent_decoded(data: bytes) -> bytes:
    """In stretches that end before a `%`: the standard function keeps an object for every escape."""
    if b"%" not in data:
        return data
    return b"".join(unquote_to_bytes(found[0]) for found in re.finditer(rb"(?s).{1,65536}[^%]*", data))


class IncomingFile:
    """Holds at most one part of a file in memory."""

    def __init__(self, blobs: Blobs, key: str, limit: int, count: Callable[[int], Awaitable[None]]) -> None:
        """`count` hears of each stretch of bytes before it is written, and may refuse it."""
        self.key = key
        self.size = 0
        self.digest = hashlib.sha256()
        self._writer = blobs.driver.writer(key)
        self._part_bytes = blobs.driver.part_bytes
        self._limit = limit
        self._count = count
        self._buffer = bytearray()

    async def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        check_size(self.size, self._limit)
        await self._count(len(data))
        self._buffer += data
        if len(self._buffer) >= self._part_bytes:
            await in_store_thread(self._flush, last=False)

    async def commit(self) -> None:
        await in_store_thread(self._flush, last=True)

    async def abort(self) -> None:
        await in_store_thread(self._writer.abort)

    def _flush(self, *, last: bool) -> None:
        part, self._buffer = self._buffer, bytearray()
        self.digest.update(part)
        if last:
            self._writer.commit(BytesIO(part))
        else:
            self._writer.write(part)


class IncomingFiles:
    def __init__(self, queue: Queue, limit: int, quota: Quota, idempotency_key: str = "") -> None:
        self.id = new_id()
        self.idempotency_key = idempotency_key
        self.quota = quota
        self.size = 0  # Of all its files.
        self.files: list[StoredFile] = []
        self.keep = False  # Set once a job may own the files.
        self._blobs = queue.blobs
        self._state = queue.state
        self._limit = limit
        self._begun: list[IncomingFile] = []
        self._allowed = min(RESERVATION_STEP_BYTES, quota.limit)
        self._has_reservation = False

    async def __aenter__(self) -> "IncomingFiles":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._begun and not self.keep:
            # The refusal does not wait for a store that has stalled; the removal goes on behind it.
            _removals.add(removal := asyncio.create_task(self._remove_files()))
            removal.add_done_callback(_removals.discard)
            await asyncio.wait([removal], timeout=REMOVAL_PATIENCE_SECONDS)

    async def _remove_files(self) -> None:
        try:
            for file in self._begun:
                await file.abort()
                if not file.key.startswith("uploads/"):  # What is there came from an earlier request.
                    await in_store_thread(self._blobs.delete, file.key)
            if self._has_reservation:
                await self._state.run_async(release(self.id))
        except (JobError, RedisError) as error:
            log.warning("the files of a refused request are left to retention: %s", error)

    async def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._allowed:
            self._has_reservation, ahead = True, max(RESERVATION_STEP_BYTES, self.size // 4)
            reserving = self.quota.reserve(
                self.id, self.size, SLOWEST_REQUEST_SECONDS, ahead=ahead, idempotency_key=self.idempotency_key
            )
            if (reserved := await self._state.run_async(reserving)) is None:
                raise too_many_bytes(self.quota.limit)
            self._allowed = reserved

    def begin(self, key: str | None = None) -> IncomingFile:
        """With no key, it is an input of the request's job."""
        if len(self._begun) == MAX_FRAMES:
            raise JobError("too_large", f"a request may carry {MAX_FRAMES} files")
        key = key or f"inputs/{self.id}.{len(self._begun)}"
        self._begun.append(IncomingFile(self._blobs, key, self._limit, self._count))
        return self._begun[-1]

    async def finish(self, file: IncomingFile, name: str) -> str:
        """Returns the file's address."""
        await file.commit()
        self.files.append(StoredFile(file.key, file.digest.hexdigest(), name))
        return self.files[-1].url

    async def add(self, data: bytes, name: str = "") -> str:
        file = self.begin()
        await file.write(data)
        return await self.finish(file, name)

    async def add_data_url(self, url: str) -> str:
        """Media never passes through Redis, so a data address becomes a file like any other."""
        header, comma, content = url.partition(",")
        if not comma:
            raise JobError("invalid_input", "a data address is data:TYPE;base64,CONTENT")
        data = await asyncio.to_thread(_decoded, content, header.lower().endswith(";base64"))
        return await self.add(data, header[len("data:") :])


def _decoded(content: str, in_base64: bool) -> bytes:
    data = percent_decoded(content.encode())
    if not in_base64:
        return data
    # Wrapped lines, the URL-safe alphabet and missing padding are all common.
    data = data.translate(FROM_URL_SAFE, string.whitespace.encode()).rstrip(b"=")
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise JobError("invalid_input", f"the data address is not base64: {error}") from error
