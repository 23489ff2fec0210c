"""The service's own files: uploads and large results."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO

from framequeue.jobs.errors import JobError, PassingError

AREAS = ("inputs", "uploads", "results", "archive")
# Every name that the service gives a file has an id first. Nothing else in the store is ever removed.
OWN_NAME = re.compile(rf"(?:{'|'.join(AREAS)})/([0-9a-f]{{32}})(\.[\w.-]+)?")


class StoreAway(PassingError):
    """The service's own store does not work now. That says nothing of a file in it, and jobs wait for it."""


class Changed(PassingError):
    """A file is no longer the version that a read began on, or that a write was meant to replace."""

    @classmethod
    def of(cls, what: object) -> "Changed":
        return cls("input_changed", f"{what} was changed by someone else meanwhile")


class Writer(ABC):
    """A file on its way into the store. Nothing shows under its key before `commit`."""

    @abstractmethod
    def write(self, part: bytes | bytearray) -> None:
        """Takes a part of at least `Blobs.part_bytes`."""

    @abstractmethod
    def commit(self, rest: bytes | bytearray) -> None:
        """Returns once the file would survive a power cut."""

    @abstractmethod
    def abort(self) -> None: ...


class Blobs(ABC):
    """While the store is away, every read and write raises `StoreAway`."""

    part_bytes: int
    url: str  # Ends with a slash.

    def set_up(self, *, is_new: bool) -> bool:
        """Makes what a store needs, if it is there already or is known to be new. False if it is neither."""
        return True

    @abstractmethod
    def writer(self, key: str) -> Writer:
        """Does no I/O itself."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A real, seekable file, whose descriptor can go to a decoder."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def written_before(self, area: str, moment: float) -> Iterator[tuple[str, float]]:
        """The keys in an area that are older than a Unix time, each with its own."""

    @abstractmethod
    def drop_partial(self, area: str, before: float) -> None:
        """Removes what writers that were killed have left."""

    @abstractmethod
    def presign_upload(self, key: str, seconds: int, size: int | None = None) -> str | None:
        """An address that takes a PUT, of that size if one is given. None if the store has no server of its own."""

    def exists(self, key: str) -> bool:
        return self.size(key) is not None

    def read(self, key: str, limit: int = -1) -> bytes:
        with self.open(key) as file:
            return file.read(limit)

    def put(self, key: str, data: bytes) -> None:
        writer = self.writer(key)
        try:
            writer.commit(data)
        except BaseException:
            writer.abort()
            raise


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise JobError("too_large", f"the file is over the limit of {limit} bytes (FRAMEQUEUE_MAX_FILE_BYTES)")
