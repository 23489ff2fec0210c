"""What a folder and an S3 prefix have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO, NamedTuple

from framequeue.schema.errors import JobError, TransientError

ABSENT = ""  # The version of a file that is not there.


class StoreUnavailable(TransientError):
    """The service's own store does not work now. That says nothing of a file in it, and jobs wait for it."""


class NoCredentials(TransientError):
    """A bucket has refused a request that had none. They are looked for again, so a job may wait for them."""


class FileChanged(TransientError):
    """A file is no longer the version that a read began on, or that a write was meant to replace."""

    @classmethod
    def of(cls, what: object) -> "FileChanged":
        return cls("input_changed", f"{what} was changed by someone else meanwhile")


class Found(NamedTuple):
    """An entry of a listing."""

    uri: str
    name: str  # What patterns are matched against.
    version: str = ""
    size: int = 0
    passed_over: str | None = None
    error: JobError | None = None  # Why it could not be looked at.
    error_is_final: bool = True
    hides_inputs: bool = False  # A folder or a line that could not be read, so the listing is not complete.
    secret_url: str = ""  # What to read, if `uri` has lost a password or a signature.
    modified: float = 0  # As a Unix time.


class Opened(NamedTuple):
    file: BinaryIO
    version: str
    age: float  # Seconds since it was written.


class Presigned(NamedTuple):
    url: str
    seconds: int  # How long it works, which may be less than was asked for.


class Writer(ABC):
    """A file on its way in. Nothing shows under its name before `commit`."""

    @abstractmethod
    def write(self, part: bytes | bytearray) -> None:
        """Takes a part of at least `Driver.part_bytes`."""

    @abstractmethod
    def commit(self, rest: BinaryIO) -> str:
        """Returns the file's version, once it would survive a power cut."""

    @abstractmethod
    def abort(self) -> None: ...


class Driver(ABC):
    """The files under one address. If that is the service's own store, every fault is `StoreUnavailable`."""

    url: str  # Ends with a slash.
    part_bytes: int
    keeps_versions = False  # Whether what a write replaces stays in the bucket. Known after the first write.

    @abstractmethod
    def walk(self, below: str = "") -> Iterator[Found]:
        """Everything in the location, or in one folder of it, as it is found."""

    @abstractmethod
    def open(self, name: str) -> Opened | None:
        """None if there is no such file."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def writer(self, name: str, replacing: str | None = None) -> Writer:
        """Does no I/O itself. With `replacing`, the commit raises `FileChanged` unless the file has that version."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def drop_partial(self, below: str, seconds: float) -> None:
        """Removes what killed writers left in a folder more than `seconds` ago."""

    def set_up(self, folders: Sequence[str], *, is_new: bool) -> bool:
        """Makes the folders of a store that is there already or is known to be new. False if it is neither."""
        return True

    def presign_upload(self, name: str, seconds: int, size: int | None = None) -> Presigned | None:
        """An address that takes a PUT, of that size if one is given. None if no server would take it."""
        return None

    def write(self, name: str, content: BinaryIO, replacing: str | None = None) -> str:
        """All or nothing. Returns the new version."""
        writer = self.writer(name, replacing)
        try:
            return writer.commit(content)
        except BaseException:
            writer.abort()
            raise

    def honours_conditions(self, name: str, content: bytes) -> bool:
        """Tries the two writes that must fail on a file which has that content. Some S3 servers let them through."""
        for wrong_version in (ABSENT, "0" * 32):
            with suppress(FileChanged):
                self.write(name, BytesIO(content), wrong_version)
                return False
        return True


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise JobError("too_large", f"the file is over the limit of {limit} bytes (FRAMEQUEUE_MAX_FILE_BYTES)")
