"""A pool of decoder processes. One that crashes or hangs is dropped, and the next job starts another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from framequeue.workers.child import Child

MODULE = "framequeue.workers.decoder_process"


class Decoders:
    def __init__(self, size: int) -> None:
        self._places = threading.Semaphore(size)
        self._idle = [Child(MODULE)]  # Started now, so that the first job finds it warm.

    @contextmanager
    def borrow(self) -> Iterator[Child]:
        with self._places:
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
