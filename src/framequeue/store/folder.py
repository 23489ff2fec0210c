"""Blobs in a folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from framequeue.jobs.errors import JobError
from framequeue.store.blobs import AREAS, OWN_NAME, Blobs, StoreAway, Writer


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        advice = f"mount it or, to begin a new store, make the folders {', '.join(AREAS)} in it"
        raise StoreAway("storage_unavailable", f"the storage folder is missing or empty; {advice}") from error
    except OSError as error:
        raise StoreAway("storage_unavailable", f"the storage folder failed: {error.strerror}") from error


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
    """The store is there while its areas' folders are. An empty mount point has none, and so is away."""

    part_bytes = 2**20

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = root.resolve().as_uri().rstrip("/") + "/"

    def set_up(self, *, is_new: bool) -> bool:
        if not (is_new or any((self._root / area).is_dir() for area in AREAS)):
            return False
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for area in AREAS:
            (self._root / area).mkdir(exist_ok=True)
        return True

    @contextmanager
    def _area_of(self, key: str) -> Iterator[tuple[int, str]]:
        """The open folder and the file's name. What is missing from it is gone, whatever is mounted meanwhile."""
        area, _, name = key.rpartition("/")
        with _faults():
            folder = os.open(self._root / (area or AREAS[0]), os.O_RDONLY | os.O_DIRECTORY)
            try:
                yield folder, name
            finally:
                os.close(folder)

    def writer(self, key: str) -> Writer:
        return FolderWriter(self._root / key)

    def open(self, key: str) -> BinaryIO:
        with self._area_of(key) as (folder, name):
            try:
                return open(name, "rb", opener=partial(os.open, dir_fd=folder))
            except FileNotFoundError:
                message = f"the store has no {key}; do the API and the workers share FRAMEQUEUE_STORAGE_URL?"
                raise JobError("input_not_found", message) from None

    def size(self, key: str) -> int | None:
        with self._area_of(key) as (folder, name), suppress(FileNotFoundError):
            return os.stat(name, dir_fd=folder).st_size
        return None

    def delete(self, key: str) -> None:
        with self._area_of(key) as (folder, name), suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)

    def written_before(self, area: str, moment: float) -> Iterator[tuple[str, float]]:
        with _faults(), os.scandir(self._root / area) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file() and (written := entry.stat().st_mtime) < moment:
                        yield f"{area}/{entry.name}", written

    def drop_partial(self, area: str, before: float) -> None:
        for key, _ in self.written_before(area, before):
            if key.endswith(".partial") and "/." in key and OWN_NAME.fullmatch(key.replace("/.", "/", 1)):
                self.delete(key)

    def presign_upload(self, key: str, seconds: int, size: int | None = None) -> None:
        return None
