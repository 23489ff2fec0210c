"""The service's own store: the files that come with jobs, uploads, large results and the archive."""

import re
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from framequeue.schema.addresses import file_path, scheme
from framequeue.schema.errors import JobError, SetupError
from framequeue.settings import Settings
from framequeue.storage.driver import Driver
from framequeue.storage.folder import FolderDriver

AREAS = ("inputs", "uploads", "results", "archive")
# Every name that the service gives a file has an id first. Nothing else in the store is ever removed.
OWN_NAME = re.compile(rf"(?:{'|'.join(AREAS)})/([0-9a-f]{{32}})(\.[\w.-]+)?")


def _own_driver(settings: Settings) -> Driver:
    url = settings.storage_url
    if url and scheme(url) == "s3":
        from framequeue.storage.s3 import S3Driver  # boto3 is slow to import, and a folder does not need it.

        return S3Driver.of_store(url, settings)
    if url and "://" in url and scheme(url) != "file":
        raise SetupError(
            "FRAMEQUEUE_STORAGE_URL is s3://BUCKET/PREFIX or a folder; "
            "the address of an S3 server goes in FRAMEQUEUE_S3_ENDPOINT_URL"
        )
    root = file_path(url) if url and scheme(url) == "file" else Path(url or settings.data / "blobs").expanduser()
    return FolderDriver(root.resolve(), ours=True)


class Blobs:
    """While the store is unavailable, every read and write raises `StoreUnavailable`."""

    def __init__(self, settings: Settings) -> None:
        """Makes nothing. `Queue` sets a new store up."""
        self.driver = _own_driver(settings)
        self.url = self.driver.url

    def set_up(self, *, is_new: bool) -> bool:
        """False if there is no store and it is not known to be new. It may then be an empty mount point."""
        return self.driver.set_up(AREAS, is_new=is_new)

    def check(self) -> None:
        self.exists("inputs/probe")

    def open(self, key: str) -> BinaryIO:
        """A real, seekable file, whose descriptor can go to a decoder."""
        if opened := self.driver.open(key):
            return opened.file
        message = f"the store has no {key}; do the API and the workers share FRAMEQUEUE_STORAGE_URL?"
        raise JobError("input_not_found", message)

    def exists(self, key: str) -> bool:
        return self.driver.size(key) is not None

    def read(self, key: str, limit: int = -1) -> bytes:
        with self.open(key) as file:
            return file.read(limit)

    def put(self, key: str, data: bytes) -> None:
        self.driver.write(key, BytesIO(data))

    def delete(self, key: str) -> None:
        self.driver.delete(key)
