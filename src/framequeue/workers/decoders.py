"""A pool of decoder processes. One that crashes or hangs is dropped, and the next job starts another."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue

from framequeue.workers.child import DECODER_PROCESS, Child


class _Places:
    """A semaphore. The standard one is written in Python, and is slow when hundreds of threads wait."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *_: object) -> None:
        self._free.put(None)


class Decoders:
    def __init__(self, size: int) -> None:
        self.size = size
        # Long videos keep their decoders, so bulk work leaves one for live jobs.
        self._places, self._bulk_places = _Places(size + 1), _Places(size)
        self._idle = [Child(DECODER_PROCESS)]  # Started now, so that the first job finds it warm.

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
            return Child(DECODER_PROCESS)
        return decoder
