"""What each kind of input address means."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from framequeue.inputs.grants import Grants
from framequeue.inputs.web import Web, parse_address
from framequeue.schema.addresses import bucket_and_key, file_path, scheme
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.keys import OPERATOR, Key
from framequeue.settings import Settings
from framequeue.storage.blobs import Blobs
from framequeue.storage.folder import file_version

if TYPE_CHECKING:
    from framequeue.storage.s3_connection import Connection

# Only the service writes these three; `Sources.check` refuses them from a caller.
STORED = "stored://"  # A file that came with its job.
OWNED = "owned:"  # Before a file address that the data folder's owner gave, which needs no --allow.
PINNED = "pinned:"  # Then an ETag, a space and an S3 address: that version or none.
UPLOAD = "upload://"
ORIGINS = {"web": {"http", "https"}, "bucket": {"s3"}, "folder": {"file", "owned"}, "store": {"stored", "upload"}}


def upload_url(id: str, key: str) -> str:
    """It holds its key's name, so that no record is needed of whose it is."""
    return f"{UPLOAD}{id}" if key == OPERATOR else f"{UPLOAD}{id}.{key}"


def upload_key(url: str) -> str:
    return f"uploads/{url[len(UPLOAD) :]}"


def origin(urls: Iterable[str]) -> str:
    """The least dependable kind of place among those that a job's files come from, or "" if it has none."""
    schemes = set(map(scheme, urls))
    return next((name for name, its_schemes in ORIGINS.items() if schemes & its_schemes), "") if schemes else ""


def as_owner(url: str, owner: bool) -> str:
    return OWNED + url if owner and scheme(url) == "file" else url


@contextmanager
def _path_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError("invalid_input", f"the path is not usable: {error}") from error


class Sources:
    def __init__(self, settings: Settings, blobs: Blobs) -> None:
        self._settings = settings
        self._blobs = blobs
        self.grants = Grants(Key(name=OPERATOR), settings, blobs.url)
        self._keep: Callable[[str], bool] = lambda file: True
        self._clients = _Clients(settings)

    def for_key(self, key: Key, keep: Callable[[str], bool] | None = None) -> "Sources":
        """`keep` hears of each file of the store that is checked, and says whether it is still to be had."""
        sources = copy.copy(self)
        sources.grants, sources._keep = self.grants.for_key(key), keep or self._keep
        return sources

    def check(self, url: str, *, owner: bool = False) -> None:
        """Refuses, at submit, a caller's address that could never be read."""
        match scheme(url):
            case "s3":
                if not re.fullmatch(r"(?is)s3://[\w.-]+/.+", url):
                    raise JobError("invalid_input", "an S3 address is s3://BUCKET/KEY")
                self.grants.check(url)
            case "http" | "https":
                parse_address(url)
            case "file":
                self._allowed_file(as_owner(url, owner))
            case "upload":
                id, file = re.search("[0-9a-f]{32}", url), upload_key(url)
                is_own = id and url == upload_url(id[0], self.grants.key.name)
                if not (is_own and self._blobs.exists(file) and self._keep(file)):
                    raise JobError("input_not_found", "nothing has been uploaded to that address")
            case _:
                raise JobError("invalid_input", "an address starts with s3:, http:, https:, data:, file: or upload:")

    def open(self, url: str, deadline: float = math.inf) -> BinaryIO:
        """A real file or, for a large S3 object, a `RangedFile`. A web download stops at the monotonic `deadline`."""
        match scheme(url):
            case "stored":
                return self._blobs.open(url.removeprefix(STORED))
            case "upload":
                return self._blobs.open(upload_key(url))
            case "s3":
                return self._open_object(url)
            case "pinned":
                version, _, url = url.removeprefix(PINNED).partition(" ")
                return self._open_object(url, version)
            case "file" | "owned":
                try:
                    return self._allowed_file(url).open("rb", buffering=0)
                except OSError as error:
                    kind = JobError if isinstance(error, PermissionError) else TransientError
                    path = file_path(url.removeprefix(OWNED))
                    raise kind("input_refused", f"cannot read {path}: {error.strerror}") from error
            case _:
                return self.web.download(url, deadline)

    def describe(self, url: str) -> tuple[str, int]:
        """A checked address's version and size, without its content. A web server need give neither."""
        match scheme(url):
            case "s3":
                from framequeue.storage.s3 import describe_object, etag
                from framequeue.storage.s3_faults import s3_faults

                with s3_faults(url, ours=False):
                    reply = describe_object(self.buckets.client, *bucket_and_key(url))
                return etag(reply), reply["ContentLength"]
            case "file" | "owned":
                with _path_faults():
                    status = self._allowed_file(url).stat()
                return file_version(status), status.st_size
            case "http" | "https":
                headers = self.web.headers(url)
                size = int(headers.get("content-length", 0))
                dated = f"{size}-{headers['last-modified']}" if "last-modified" in headers else str(size)
                return headers.get("etag", dated).strip('"'), size
            case _:
                return "", 0

    def allowed_path(self, url: str) -> Path:
        """Of a file or a folder, which need not exist."""
        given = file_path(url.removeprefix(OWNED))
        if not given.is_absolute():
            raise JobError("invalid_input", "a file address is file:///ABSOLUTE/PATH")
        with _path_faults():
            path = given.resolve()
        if not (url.startswith(OWNED) or any(path.is_relative_to(folder) for folder in self._settings.allow)):
            raise JobError("input_refused", f"{given} is not under a folder named with --allow")
        self.grants.check(path.as_uri())
        return path

    def _allowed_file(self, url: str) -> Path:
        path = self.allowed_path(url)
        with _path_faults():
            if not path.is_file():
                raise JobError("input_not_found", f"there is no file {file_path(url.removeprefix(OWNED))}")
        return path

    def _open_object(self, url: str, version: str = "") -> BinaryIO:
        from framequeue.storage.s3 import open_object

        limit, small = self._settings.max_file_bytes, self._settings.ranged_read_bytes
        return open_object(self.buckets, *bucket_and_key(url), limit, version=version, whole_up_to=small)[0]

    @property
    def buckets(self) -> "Connection":
        return self._clients.buckets

    @property
    def web(self) -> Web:
        return self._clients.web


class _Clients:
    """Made at first use, and shared by every key."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def buckets(self) -> "Connection":
        from framequeue.storage.s3_connection import Connection, Server

        return Connection(Server.of_inputs(self._settings))

    @cached_property
    def web(self) -> Web:
        return Web(self._settings.allow_networks, self._settings.max_file_bytes)
