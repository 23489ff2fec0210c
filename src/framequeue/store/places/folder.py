"""A folder as a batch's source or output."""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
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
PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{file_version(status)}"


@contextmanager
def _real_folder(path: Path, *, create: bool = False) -> Iterator[int]:
    """A descriptor, reached through no link, so that one made after `path` was checked leads nowhere."""
    folder = os.open(path.anchor, PASS_THROUGH)
    try:
        for name in path.parts[1:]:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            outer, folder = folder, os.open(name, PASS_THROUGH, dir_fd=folder)
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def _version_in(folder: int, name: str) -> str:
    try:
        return _version(os.stat(name, dir_fd=folder))
    except FileNotFoundError:
        return ABSENT


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


class FolderPlace(Place):
    def __init__(self, root: Path, check: Callable[[Path, bool], None] = lambda path, writing: None) -> None:
        """`root` has no link in it. `check` refuses a path that a link has led to."""
        self._root = root
        self._check = check
        self.url = root.as_uri().rstrip("/") + "/"

    @contextmanager
    def _faults(self, name: str) -> Iterator[Path]:
        try:
            yield self._root / name
        except OSError as error:
            raise JobError("output_failed", f"{self._root / name}: {error.strerror}") from error

    def _resolve(self, path: Path, *, writing: bool) -> Path:
        if (real := Path(os.path.realpath(path))) != path:
            try:
                self._check(real, writing)
            except JobError:  # Its message would tell where the link leads.
                raise OSError(errno.EACCES, "a link leads from there to a place that may not be used") from None
        return real

    def _uri(self, name: str) -> str:
        return self.url + quote(os.fsencode(name))

    def _unreadable(self, name: str, error: OSError) -> Found:
        code = "input_not_found" if isinstance(error, FileNotFoundError) else "input_refused"
        return Found(self._uri(name), name, error=JobError(code, f"cannot read {self._root / name}: {error.strerror}"))

    def walk(self, below: str = "") -> Iterator[Found]:
        try:
            with os.scandir(self._resolve(self._root / below, writing=False)) as entries:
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
            path = self._resolve(path, writing=False)
            with _real_folder(path.parent) as folder:
                flags = os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would wait for ever.
                file = open(path.name, "rb", opener=lambda name, mode: os.open(name, mode | flags, dir_fd=folder))  # noqa: SIM115
            status = os.fstat(file.fileno())
            return Opened(file, _version(status), time.time() - status.st_mtime)
        return None

    def write(self, name: str, content: BinaryIO, replacing: str | None = None) -> str:
        with self._faults(name) as path, ExitStack() as cleanup:
            root = cleanup.enter_context(_real_folder(self._resolve(self._root, writing=True), create=True))
            parent = cleanup.enter_context(_real_folder(self._resolve(path.parent, writing=True), create=True))
            partial = PARTIAL + secrets.token_hex(8)
            cleanup.callback(_remove, root, partial)
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=root), "wb") as file:
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            folder = os.open(".", os.O_RDONLY, dir_fd=parent)
            cleanup.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)  # Makes one step of the comparison and the renaming.
            if replacing not in (None, _version_in(folder, path.name)):
                raise Changed.of(path)
            os.rename(partial, path.name, src_dir_fd=root, dst_dir_fd=folder)
            version = _version_in(folder, path.name)
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.fsync(folder)
            return version

    def delete(self, name: str) -> None:
        with (
            self._faults(name) as path,
            suppress(FileNotFoundError),
            _real_folder(self._resolve(path.parent, writing=True)) as folder,
        ):
            _remove(folder, path.name)

    def tidy(self) -> None:
        for path in self._root.glob(f"{PARTIAL}*"):
            with suppress(OSError, JobError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    self.delete(path.name)
