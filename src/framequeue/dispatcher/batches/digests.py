"""Digests of inputs' whole contents, by which the same bytes are known under another time or name."""

import hashlib
import os
import re
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from framequeue.inputs.sources import Sources, as_owner
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind
from framequeue.storage.folder import file_version

# Reading a larger video through would cost too much beside decoding a few of its frames.
LARGEST_SAMPLED_VIDEO = 64 * 2**20
READERS = 4
CHUNK_FILES, CHUNK_BYTES = 256, 8 * 2**20  # What one reader takes at a time.
BLOCK_BYTES = 2**20
# An MD5 of the object, or of its parts' MD5s. Some gateways give zeros for every object.
CONTENT_ETAG = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")


class SourceFile(NamedTuple):
    uri: str
    version: str
    size: int = 0
    secret_url: str = ""  # What to read, if `uri` has lost a password or a signature.
    digest: str | None = None
    reads: int = 1


def etag_digest(uri: str, version: str | None) -> str | None:
    """An S3 object's listing gives its digest for nothing."""
    return f"etag:{version}" if uri.startswith("s3:") and CONTENT_ETAG.fullmatch(version or "") else None


def is_worth_reading(uri: str, size: int, *, segmented: bool) -> bool:
    return uri.startswith("file:") and (size <= LARGEST_SAMPLED_VIDEO or segmented or address_kind(uri) == "image")


class Digester:
    """Reads files on threads of its own, a little ahead of the workers. Inputs come back in their order."""

    def __init__(self, sources: Sources, *, owner: bool, segmented: bool) -> None:
        self._sources = sources
        self._owner = owner
        self._segmented = segmented
        self._pool = ThreadPoolExecutor(READERS)
        self._closed = threading.Event()
        self._chunks: deque[Future[list[SourceFile]]] = deque()
        self._ready: list[SourceFile] = []
        self.held = 0

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def add(self, inputs: list[SourceFile]) -> None:
        self.held += len(inputs)
        start = size = 0
        for end, given in enumerate(inputs, 1):
            size += given.size
            if size >= CHUNK_BYTES or end - start == CHUNK_FILES or end == len(inputs):
                self._chunks.append(self._pool.submit(self._digest_all, inputs[start:end]))
                start, size = end, 0

    def take(self, most: int) -> list[SourceFile]:
        """Those that are ready. One that could not be read has no digest, and its worker will say why."""
        while self._chunks and self._chunks[0].done():
            self._ready += self._chunks.popleft().result()
        taken, self._ready = self._ready[:most], self._ready[most:]
        self.held -= len(taken)
        return taken

    def _digest_all(self, inputs: list[SourceFile]) -> list[SourceFile]:
        return [given._replace(digest=self._digest(given)) for given in inputs]

    def _digest(self, given: SourceFile) -> str | None:
        if not is_worth_reading(given.uri, given.size, segmented=self._segmented):
            return etag_digest(given.uri, given.version)
        with suppress(JobError, OSError), self._sources.open(as_owner(given.uri, self._owner)) as file:
            digest, left = hashlib.sha256(), given.size
            while left and not self._closed.is_set() and (block := file.read(min(left, BLOCK_BYTES))):
                digest.update(block)
                left -= len(block)
            if not left and file_version(os.fstat(file.fileno())) == given.version:
                return f"sha256:{digest.hexdigest()}"
        return None
