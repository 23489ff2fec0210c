"""Child processes that cannot outlive their parent, and what a long-lived one needs."""

import ctypes
import fcntl
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Process:
    """Runs in a session of its own, so that Ctrl-C reaches only the parent, which stops things in order."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        try:
            self._popen = subprocess.Popen(command, stdin=watched, start_new_session=True, **options)
            if sys.platform == "linux":
                # The kernel kills the child when our end closes, even inside a C call that holds the GIL.
                fcntl.fcntl(watched, fcntl.F_SETOWN, self._popen.pid)
                fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(watched)

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    def ask_to_stop(self, number: int = signal.SIGTERM) -> None:
        self._popen.send_signal(number)

    def stop(self, patience: float = 0) -> int:
        """Wait up to `patience` seconds for the process to end, kill it if need be, and give its exit code."""
        try:
            self._popen.wait(patience)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        code = self._popen.wait()
        self._lifeline.close()
        return code


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Importing torch and transformers makes many lasting objects, and collections take a quarter of its time."""
    usual, full_collections = gc.get_threshold(), gc.get_stats()[-1]["collections"]
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        if gc.get_stats()[-1]["collections"] > full_collections:  # The work was large, and so may its garbage be.
            gc.collect()


def release_freed_memory() -> None:
    """Only glibc needs this, and only it has the call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the current folder off the import path: a stray `celery.py` there must not be run.
    return [sys.executable, "-P", "-m", module, *arguments]
