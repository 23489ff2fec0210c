"""A pool of decoder processes. One that crashes or hangs is dropped, and the next job starts another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from framequeue.workers.child import Child

MODULE = "framequeue.workers.decoder_process"


class Decoders:
    def __init__(self, size: int) -> None:
        # Long videos keep their decoders, so bulk work leaves one for live jobs.
        self._places, self._bulk_places = threading.Semaphore(size + 1), threading.Semaphore(size)
        self._idle = [Child(MODULE)]  # Started now, so that the first job finds it warm.

    @contextmanager
    def borrow(self, *, live: bool) -> Iterator[Child]:
        with nullcontext() if live else self._bulk_places, self._places:
            decoder = self._take()
            try:
                yield decoder
            finally:
                self._idle.append(decoder)

    def _take(self) -> Child:
        try:
            while not (decoder := self._idle.pop()).alive:
                decoder.close()
        except IndexError:
            return Child(MODULE)
        return decoder
