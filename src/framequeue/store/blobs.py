"""The service's own files: uploads and large results."""

from abc import ABC, abstractmethod
from typing import BinaryIO

from framequeue.jobs.errors import JobError, PassingError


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
    part_bytes: int

    @abstractmethod
    def writer(self, key: str) -> Writer:
        """Does no I/O itself."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A real, seekable file, whose descriptor can go to a decoder."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def presign_upload(self, key: str, seconds: int) -> str | None:
        """An address that takes a PUT, or None if the store has no server of its own."""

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
