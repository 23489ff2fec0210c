"""A remote file that is fetched as it is read, and no byte of it twice."""

import io
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

BLOCK = 2**19
LONGEST_FETCH = 64  # In blocks.


class Seekable(io.RawIOBase):
    """A read-only file, made from a way to read at an offset."""

    size: int
    _position = 0

    def read_at(self, offset: int, count: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self._position)
        data = self.read_at(self._position, count) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position)) or b""


class RangedFile(Seekable):
    """Fetches grow while the reading goes straight on, so that reading it all costs about one download."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self.seconds = 0.0  # Spent in fetching.
        self._fetch = fetch
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115  (closed with this file)
        self._have = bytearray(-(-size // BLOCK))

    def read_at(self, offset: int, count: int) -> bytes:
        end = -(-(offset + count) // BLOCK)
        while (first := self._have.find(0, offset // BLOCK, end)) >= 0:
            read_straight = first - self._have.rfind(0, 0, first) - 1
            stop = first + min(max(end - first, read_straight // 2), LONGEST_FETCH)
            held = self._have.find(1, first, stop)
            self._fill(first, min(stop, len(self._have)) if held < 0 else held)
        return os.pread(self._copy.fileno(), count, offset)

    def _fill(self, first: int, stop: int) -> None:
        began = time.perf_counter()
        self._copy.seek(first * BLOCK)
        self._copy.write(self._fetch(first * BLOCK, min(stop * BLOCK, self.size)))
        self._copy.flush()
        self._have[first:stop] = b"\1" * (stop - first)
        self.seconds += time.perf_counter() - began

    def close(self) -> None:
        self._copy.close()
        super().close()
