"""Lets a decoder read a remote file through its parent, which alone has the credentials and the connection."""

import errno
import io
import os
import socket
import stat
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import BinaryIO, cast

from framequeue.storage.ranges import RangedFile, Seekable
from framequeue.threads import in_background

NUMBERS = struct.Struct("QQ")
BUFFER_BYTES = 2**17

Waiting = Callable[[], AbstractContextManager[None]]


class DecoderFile:
    """The parent's end. Send `file` to the decoder: a real file as it is, and for a remote one a socket.

    Each remote read is made within `waiting`.
    """

    def __init__(self, file: BinaryIO | RangedFile, waiting: Waiting = nullcontext) -> None:
        self.remote = file if isinstance(file, RangedFile) else None
        self.file = cast(BinaryIO, file)
        self._fault: Exception | None = None
        if self.remote:
            self._link, theirs = socket.socketpair()
            self.file = os.fdopen(theirs.detach(), "rb")
            self._serving = in_background(self._serve, self.remote, waiting)

    def fetch_seconds(self) -> float:
        """The time spent in fetching since the last call.

        Raises if a fetch has failed: a decoder may take that for damage, or step over it.
        """
        if self._fault:
            raise self._fault
        if not self.remote:
            return 0
        seconds, self.remote.seconds = self.remote.seconds, 0
        return seconds

    def close(self) -> None:
        if self.remote:
            self._hang_up()
            self._serving.result()
            self._link.close()
            self.file.close()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _serve(self, remote: RangedFile, waiting: Waiting) -> None:
        try:
            self._link.sendall(NUMBERS.pack(0, remote.size))
            while request := self._link.recv(NUMBERS.size, socket.MSG_WAITALL):
                with waiting():
                    data = remote.read_at(*NUMBERS.unpack(request))
                self._link.sendall(data)
        except Exception as error:
            self._fault = error
            self._hang_up()


class _RemoteFile(Seekable):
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
    return cast(BinaryIO, io.BufferedReader(_RemoteFile(file, report), BUFFER_BYTES))
