"""Files in a folder."""

import errno
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote

from framequeue.schema.errors import JobError
from framequeue.storage.driver import ABSENT, Driver, FileChanged, Found, Opened, StoreUnavailable, Writer

PARTIAL = ".framequeue-partial-"
PARTIAL_NAME = re.compile(rf"{re.escape(PARTIAL)}.*|\.[0-9a-f]{{32}}.*\.partial")  # The second form is 0.4.0's.
PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW

Result = TypeVar("Result")


def file_version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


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


def _open(folder: int, name: str) -> Opened:
    flags = os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would wait for ever.
    file = open(name, "rb", opener=lambda name, mode: os.open(name, mode | flags, dir_fd=folder))  # noqa: SIM115
    status = os.fstat(file.fileno())
    return Opened(file, _version(status), time.time() - status.st_mtime)


class FolderDriver(Driver):
    """The service's own store counts as there while its folders are, and a write never makes them."""

    part_bytes = 2**20

    def __init__(
        self, root: Path, check: Callable[[Path, bool], None] = lambda path, writing: None, *, ours: bool = False
    ) -> None:
        """`root` has no link in it. `check` refuses a path that a link has led to."""
        self.root = root
        self.ours = ours
        self._check = check
        self.url = root.as_uri().rstrip("/") + "/"

    def set_up(self, folders: Sequence[str], *, is_new: bool) -> bool:
        if not (is_new or any((self.root / name).is_dir() for name in folders)):
            return False
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in folders:
            (self.root / name).mkdir(exist_ok=True)
        return True

    def _store_fault(self, error: OSError) -> StoreUnavailable:
        if not isinstance(error, FileNotFoundError):
            return StoreUnavailable("storage_unavailable", f"the storage folder failed: {error.strerror}")
        advice = "mount it or, to begin a new store, make the folders inputs, uploads, results, archive in it"
        return StoreUnavailable("storage_unavailable", f"the storage folder is missing or empty; {advice}")

    @contextmanager
    def faults(self, name: str) -> Iterator[Path]:
        try:
            yield self.root / name
        except OSError as error:
            if self.ours:
                raise self._store_fault(error) from error
            raise JobError("output_failed", f"{self.root / name}: {error.strerror}") from error

    def resolve(self, path: Path, *, writing: bool) -> Path:
        if (real := Path(os.path.realpath(path))) != path:
            try:
                self._check(real, writing)
            except JobError:  # Its message would tell where the link leads.
                raise OSError(errno.EACCES, "a link leads from there to a place that may not be used") from None
        return real

    def _with_file(self, name: str, use: Callable[[int, str], Result], *, follow: bool = True) -> Result | None:
        """Calls `use` with the file's open folder and its name. None if the file is not there."""
        with self.faults(name) as path, suppress(*(() if self.ours else (FileNotFoundError,))):
            path = self.resolve(path, writing=False) if follow else self.resolve(path.parent, writing=True) / path.name
            with _real_folder(path.parent) as folder, suppress(FileNotFoundError):
                return use(folder, path.name)
        return None

    def open(self, name: str) -> Opened | None:
        return self._with_file(name, _open)

    def size(self, name: str) -> int | None:
        return self._with_file(name, lambda folder, name: os.stat(name, dir_fd=folder).st_size)

    def delete(self, name: str) -> None:
        self._with_file(name, lambda folder, name: os.unlink(name, dir_fd=folder), follow=False)

    def writer(self, name: str, replacing: str | None = None) -> Writer:
        return FolderWriter(self, name, replacing)

    def drop_partial(self, below: str, seconds: float) -> None:
        for path in (self.root / below).glob(".*"):
            with suppress(OSError, JobError):
                if PARTIAL_NAME.fullmatch(path.name) and time.time() - path.stat().st_mtime > seconds:
                    self.delete(below + path.name)

    def walk(self, below: str = "") -> Iterator[Found]:
        try:
            with os.scandir(self.resolve(self.root / below, writing=False)) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        yield from self.walk(f"{below}{entry.name}/")
                    else:
                        yield self._found(below + entry.name, entry)
        except OSError as error:
            if self.ours and below.count("/") < 2:  # Any deeper folder is not the store's own.
                raise self._store_fault(error) from error
            yield self._unreadable(below, error)._replace(hides_inputs=True)

    def _uri(self, name: str) -> str:
        return self.url + quote(os.fsencode(name))

    def _unreadable(self, name: str, error: OSError) -> Found:
        code = "input_not_found" if isinstance(error, FileNotFoundError) else "input_refused"
        return Found(self._uri(name), name, error=JobError(code, f"cannot read {self.root / name}: {error.strerror}"))

    def _found(self, name: str, entry: os.DirEntry[str]) -> Found:
        try:
            status = entry.stat()
        except OSError as error:
            return self._unreadable(name, error)
        # A link to a folder may lead in a circle, and a pipe would never end.
        reason = None if entry.is_file() else "linked_folder" if entry.is_dir() else "not_a_file"
        return Found(self._uri(name), name, file_version(status), status.st_size, reason, modified=status.st_mtime)


class FolderWriter(Writer):
    """Writes a hidden file, and renames it."""

    def __init__(self, driver: FolderDriver, name: str, replacing: str | None) -> None:
        self._driver = driver
        self._name = name
        self._replacing = replacing
        # Each folder of the store may be a disk of its own. In an output, readers take all that `results/` has.
        self._partial = (name.rpartition("/")[0] + "/" if driver.ours else "") + PARTIAL + secrets.token_hex(8)

    def _folder(self, name: str) -> AbstractContextManager[int]:
        driver = self._driver
        return _real_folder(driver.resolve((driver.root / name).parent, writing=True), create=not driver.ours)

    @contextmanager
    def _appending(self) -> Iterator[tuple[int, BinaryIO]]:
        with self._driver.faults(self._name), self._folder(self._partial) as folder:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with os.fdopen(os.open(Path(self._partial).name, flags, 0o666, dir_fd=folder), "wb") as file:
                yield folder, file

    def write(self, part: bytes | bytearray) -> None:
        with self._appending() as (_, file):
            file.write(part)

    def commit(self, rest: BinaryIO) -> str:
        path, ours = self._driver.root / self._name, self._driver.ours
        with self._appending() as (source, file), self._folder(self._name) as parent, ExitStack() as cleanup:
            shutil.copyfileobj(rest, file)
            file.flush()
            cleanup.callback(os.close, folder := os.open(".", os.O_RDONLY, dir_fd=parent))
            if not ours:
                os.fsync(file.fileno())
                fcntl.flock(folder, fcntl.LOCK_EX)  # Makes one step of the comparison and the renaming.
            if self._replacing is not None and self._replacing != _version_in(folder, path.name):
                raise FileChanged.of(path)
            os.rename(Path(self._partial).name, path.name, src_dir_fd=source, dst_dir_fd=folder)
            version = _version(os.fstat(file.fileno()))
            if ours:  # Nothing points to it yet, and in this order one commit of the journal covers both syncs.
                os.fsync(file.fileno())
            else:
                fcntl.flock(folder, fcntl.LOCK_UN)
            os.fsync(folder)
            return version

    def abort(self) -> None:
        with suppress(JobError):
            self._driver.delete(self._partial)
