"""Lets a decoder read a remote file through its worker, which alone has the credentials and the connection."""

import errno
import io
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import BinaryIO, cast

from framequeue.store.ranges import RangedFile, Seekable

NUMBERS = struct.Struct("QQ")
BUFFER_BYTES = 2**17

Waiting = Callable[[], AbstractContextManager[None]]


class Loan:
    """The worker's end. `file` goes to the decoder in place of the real one. Each read is made within `waiting`."""

    def __init__(self, remote: RangedFile, waiting: Waiting = nullcontext) -> None:
        self._waiting = waiting
        self._remote = remote
        self._link, theirs = socket.socketpair()
        self.file: BinaryIO = os.fdopen(theirs.detach(), "rb")
        self._fault: Exception | None = None
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()

    def settle(self) -> float:
        """Gives the seconds spent in fetching since the last call.

        Raises if a fetch has failed: a decoder may take that for damage, or step over it.
        """
        if self._fault:
            raise self._fault
        seconds, self._remote.seconds = self._remote.seconds, 0
        return seconds

    def close(self) -> None:
        self._hang_up()
        self._server.join()
        self._link.close()
        self.file.close()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        try:
            self._link.sendall(NUMBERS.pack(0, self._remote.size))
            while request := self._link.recv(NUMBERS.size, socket.MSG_WAITALL):
                with self._waiting():
                    data = self._remote.read_at(*NUMBERS.unpack(request))
                self._link.sendall(data)
        except Exception as error:
            self._fault = error
            self._hang_up()


class _Borrowed(Seekable):
    def __init__(self, file: BinaryIO, report: Callable[[], None]) -> None:
        self._file = file
        self._report = report
        self.size = NUMBERS.unpack(file.read(NUMBERS.size))[1]

    def read_at(self, offset: int, count: int) -> bytes:
        os.write(self._file.fileno(), NUMBERS.pack(offset, count))
        if len(data := self._file.read(count)) < count:
            raise OSError(errno.EIO, "the worker could not fetch the file")
        self._report()  # A long file that has to be read through is not a hang.
        return data


def readable(file: BinaryIO, report: Callable[[], None]) -> BinaryIO:
    """The decoder's end. An ordinary file stays as it is."""
    if not stat.S_ISSOCK(os.fstat(file.fileno()).st_mode):
        return file
    return cast(BinaryIO, io.BufferedReader(_Borrowed(file, report), BUFFER_BYTES))
