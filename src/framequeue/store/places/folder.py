"""A folder as a batch's source or output."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from framequeue.jobs.errors import JobError
from framequeue.store.blobs import Changed
from framequeue.store.places.base import ABSENT, Found, Opened, Place
from framequeue.store.sources import file_version

PARTIAL = ".framequeue-partial-"
ABANDONED_SECONDS = 5


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{file_version(status)}"


class FolderPlace(Place):
    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = root.as_uri().rstrip("/") + "/"

    @contextmanager
    def _faults(self, name: str) -> Iterator[Path]:
        try:
            yield self._root / name
        except OSError as error:
            raise JobError("output_failed", f"{self._root / name}: {error.strerror}") from error

    def _uri(self, name: str) -> str:
        return self.url + quote(os.fsencode(name))

    def _unreadable(self, name: str, error: OSError) -> Found:
        code = "input_not_found" if isinstance(error, FileNotFoundError) else "input_refused"
        return Found(self._uri(name), name, error=JobError(code, f"cannot read {self._root / name}: {error.strerror}"))

    def walk(self, below: str = "") -> Iterator[Found]:
        try:
            with os.scandir(self._root / below) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        yield from self.walk(f"{below}{entry.name}/")
                    else:
                        yield self._found(below + entry.name, entry)
        except OSError as error:
            yield self._unreadable(below, error)._replace(hides_inputs=True)

    def _found(self, name: str, entry: os.DirEntry[str]) -> Found:
        try:
            status = entry.stat()
        except OSError as error:
            return self._unreadable(name, error)
        # A link to a folder may lead in a circle, and a pipe would never end.
        reason = None if entry.is_file() else "linked_folder" if entry.is_dir() else "not_a_file"
        return Found(self._uri(name), name, file_version(status), status.st_size, reason)

    def open(self, name: str) -> Opened | None:
        with self._faults(name) as path, suppress(FileNotFoundError):
            file = path.open("rb")
            status = os.fstat(file.fileno())
            return Opened(file, _version(status), time.time() - status.st_mtime)
        return None

    def write(self, name: str, content: BinaryIO, replacing: str | None = None) -> str:
        with self._faults(name) as path, ExitStack() as cleanup:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._root / (PARTIAL + secrets.token_hex(8))
            cleanup.callback(partial.unlink, missing_ok=True)
            with partial.open("wb") as file:
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            folder = os.open(path.parent, os.O_RDONLY)
            cleanup.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)  # Makes one step of the comparison and the renaming.
            if replacing not in (None, _version(path.stat()) if path.exists() else ABSENT):
                raise Changed.of(path)
            partial.rename(path)
            version = _version(path.stat())
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.fsync(folder)
            return version

    def delete(self, name: str) -> None:
        with self._faults(name) as path:
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        for path in self._root.glob(f"{PARTIAL}*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()
