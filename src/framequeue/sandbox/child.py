"""Calls to an object in a child process, which can be killed when it hangs.

Files and pixels travel as descriptors of unnamed files: nothing is copied, and nothing outlives a crash.
"""

import ctypes
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from framequeue.logs import show_logs
from framequeue.processes import Process, python_command
from framequeue.schema.errors import JobError, SetupError

HEADER_BYTES = 8
MAX_DESCRIPTORS = 253  # Linux's limit for one message.
MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)

Report = Callable[[str], None]


class ChildDied(Exception):
    """Its message completes "the process ...": how it ended."""


@dataclass(frozen=True)
class _Progress:
    step: str


def shared_memory() -> BinaryIO:
    if sys.platform == "linux":  # Not /dev/shm, which has 64 MB in a container.
        # conda-forge's Python, which the Neuron image has, is built without `os.memfd_create`.
        if (descriptor := _libc.memfd_create(b"pixels", MFD_CLOEXEC)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return os.fdopen(descriptor, "r+b", buffering=0)
    return tempfile.TemporaryFile()


def _send(link: socket.socket, message: Any, files: Sequence[BinaryIO] = ()) -> None:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    data = len(body).to_bytes(HEADER_BYTES) + body
    sent = socket.send_fds(link, [data], [file.fileno() for file in files]) if files else 0
    if sent < len(data):
        link.sendall(data[sent:])


def _receive(link: socket.socket) -> tuple[Any, list[BinaryIO]]:
    header, descriptors, _, _ = socket.recv_fds(link, HEADER_BYTES, MAX_DESCRIPTORS)
    if not header:
        raise EOFError
    body = bytearray(int.from_bytes(header))
    unread = memoryview(body)
    while unread:
        if not (count := link.recv_into(unread)):
            raise EOFError
        unread = unread[count:]
    return pickle.loads(body), [os.fdopen(descriptor, "rb") for descriptor in descriptors]


class Child:
    def __init__(self, module: str) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = Process(python_command(module, str(theirs.fileno())), pass_fds=[theirs.fileno()])

    @property
    def alive(self) -> bool:
        return self._process.exit_code is None

    def call(
        self,
        method: str,
        *arguments: Any,
        files: Sequence[BinaryIO] = (),
        silence: float | None,
        report: Report = lambda step: None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """Kills the child if it shows no progress for `silence` seconds."""
        try:
            self._link.settimeout(silence)
            _send(self._link, (method, arguments), files)
            meanwhile()
            while isinstance(reply := _receive(self._link)[0], _Progress):
                report(reply.step)
        except TimeoutError:
            self.close()
            raise ChildDied(f"made no progress for {silence:g} s") from None
        except (EOFError, OSError):
            code = self.close(patience=1)
            raise ChildDied(f"ended with {signal.Signals(-code).name if code < 0 else f'code {code}'}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self, patience: float = 0) -> int:
        code = self._process.stop(patience)
        self._link.close()
        return code


def answer_calls(make: Callable[[Report], object]) -> None:
    """The child's main loop. A method gets the files that came with its call first, and must close them."""
    # systemd signals every process of a unit, and the parent needs this one while it drains.
    signal.signal(signal.SIGTERM, lambda *_: None)
    show_logs(os.environ.get("FRAMEQUEUE_LOG_FORMAT", "text"))
    link = socket.socket(fileno=int(sys.argv[1]))
    target = make(lambda step: _send(link, _Progress(step)))
    with suppress(EOFError, ConnectionError):
        while True:
            (method, arguments), files = _receive(link)
            try:
                reply = getattr(target, method)(files, *arguments)
            except (JobError, SetupError) as error:
                reply = error
            _send(link, reply)
