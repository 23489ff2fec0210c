"""Copies of the files that callers have opened, and may have read or be sharing between jobs."""

import inspect
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, TextIOBase
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast
from weakref import WeakValueDictionary

from framequeue.schema.errors import JobError

MEMORY_BYTES = 64 * 2**20  # A larger copy goes to a temporary file.

_turns: WeakValueDictionary[int, threading.Lock] = WeakValueDictionary()
_turns_lock = threading.Lock()


@contextmanager
def turn_at(shared: object) -> Iterator[None]:
    """A file has one position, so jobs that were given the same one read it in turn."""
    with _turns_lock:
        turn = _turns.setdefault(id(shared), threading.Lock())
    with turn:
        yield


@contextmanager
def _rewound(file: Any) -> Iterator[None]:
    position = file.tell() if hasattr(file, "seekable") and file.seekable() else None
    if position:
        file.seek(0)
    yield
    if position is not None:
        with suppress(OSError):  # A gzip file says that it can seek, even around a pipe.
            file.seek(position)


def copy_of(file: Any) -> BinaryIO:
    """The whole file, wherever its position is, and that stays. Of one that cannot seek, what is left."""
    if isinstance(file, TextIOBase) or inspect.iscoroutinefunction(file.read):
        raise TypeError(f"an open file must be an ordinary binary one, not {type(file).__name__}; or give its bytes")
    copy = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115  (The caller closes it.)
    try:
        with turn_at(file), _rewound(file):
            shutil.copyfileobj(file, copy)
        if not copy.tell():
            raise ValueError("it is empty, or was read already and cannot be rewound")
    except ValueError as error:  # As a closed file raises.
        copy.close()
        raise JobError("invalid_input", f"the open file cannot be sent: {error}") from error
    if copy.tell() > MEMORY_BYTES:
        copy.flush()
        return cast(BinaryIO, copy)
    with copy:  # httpx asks a file for its descriptor, which would move this one to disk.
        copy.seek(0)
        return BytesIO(copy.read())
