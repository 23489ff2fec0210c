"""What a batch needs of a folder or an S3 prefix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from framequeue.jobs.errors import JobError

ABSENT = ""  # The version of a file that is not there.


class Found(NamedTuple):
    """Something in a source."""

    uri: str
    name: str  # What patterns are matched against.
    version: str = ""
    size: int = 0
    passed_over: str | None = None
    error: JobError | None = None  # Why it could not be looked at.
    error_is_final: bool = True
    hides_inputs: bool = False  # A folder or a line that could not be read, so the listing is not complete.
    secret_url: str = ""  # What to read, if `uri` has lost a password or a signature.


class Opened(NamedTuple):
    file: BinaryIO
    version: str
    age: float  # Seconds since it was written.


class Place(ABC):
    url: str  # Ends with a slash.

    @abstractmethod
    def walk(self, below: str = "") -> Iterator[Found]:
        """Everything in the place, or in one folder of it, as it is found."""

    @abstractmethod
    def open(self, name: str) -> Opened | None: ...

    @abstractmethod
    def write(self, name: str, content: BinaryIO, replacing: str | None = None) -> str:
        """All or nothing, and durable. Gives the new version. Raises `Changed` unless the old is `replacing`."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def tidy(self) -> None:  # noqa: B027
        """Removes what a killed writer has left."""
