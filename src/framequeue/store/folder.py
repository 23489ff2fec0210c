"""Blobs in a folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from framequeue.jobs.errors import JobError, PassingError
from framequeue.store.blobs import AREAS, OWN_NAME, Blobs, Writer


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PassingError("storage_unavailable", f"the storage folder failed: {error.strerror}") from error


class FolderWriter(Writer):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")

    def write(self, part: bytes | bytearray) -> None:
        with _faults(), self._partial.open("ab") as file:
            file.write(part)

    def commit(self, rest: bytes | bytearray) -> None:
        with _faults():
            with self._partial.open("ab") as file:
                file.write(rest)
                file.flush()
                # Renamed first, so that one commit of the file system's journal covers both syncs.
                self._partial.rename(self._path)
                os.fsync(file.fileno())
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def abort(self) -> None:
        with suppress(OSError):
            self._partial.unlink()


class FolderBlobs(Blobs):
    part_bytes = 2**20

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = root.resolve().as_uri().rstrip("/") + "/"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for area in AREAS:
            (root / area).mkdir(exist_ok=True)

    def writer(self, key: str) -> Writer:
        return FolderWriter(self._root / key)

    def open(self, key: str) -> BinaryIO:
        with _faults():
            try:
                return (self._root / key).open("rb")
            except FileNotFoundError:
                message = f"the store has no {key}; do the API and the workers share FRAMEQUEUE_STORAGE_URL?"
                raise JobError("input_not_found", message) from None

    def exists(self, key: str) -> bool:
        with _faults():
            return (self._root / key).is_file()

    def delete(self, key: str) -> None:
        with _faults():
            (self._root / key).unlink(missing_ok=True)

    def written_before(self, area: str, moment: float) -> Iterator[tuple[str, float]]:
        with _faults(), os.scandir(self._root / area) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file() and (written := entry.stat().st_mtime) < moment:
                        yield f"{area}/{entry.name}", written

    def drop_partial(self, area: str, before: float) -> None:
        with _faults():
            for path in (self._root / area).glob(".*.partial"):
                with suppress(FileNotFoundError):
                    if OWN_NAME.fullmatch(f"{area}/{path.name[1:]}") and path.stat().st_mtime < before:
                        path.unlink()

    def presign_upload(self, key: str, seconds: int) -> None:
        return None
