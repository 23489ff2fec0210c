"""A pool of decoder processes. One that crashes or hangs is dropped, and the next job starts another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from queue import SimpleQueue

from framequeue.workers.child import DECODER_PROCESS, Child
from framequeue.workers.lending import Waiting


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
        self._remote_places: dict[tuple[str, bool], _Places] = {}
        self._idle = [Child(DECODER_PROCESS)]  # Started now, so that the first job finds it warm.

    @contextmanager
    def borrow(self, *, live: bool) -> Iterator[Child]:
        with nullcontext() if live else self._bulk_places, self._places, self._decoder() as decoder:
            yield decoder

    @contextmanager
    def borrow_for_remote_file(self, key: str, waiting: Waiting, *, live: bool) -> Iterator[Child]:
        """A decoder stands still whenever the file's bucket does, so each key has places of its own for these."""
        with ExitStack() as held:
            with waiting():
                held.enter_context(self._remote_places.setdefault((key, live), _Places(self.size)))
            yield held.enter_context(self._decoder())

    @contextmanager
    def _decoder(self) -> Iterator[Child]:
        decoder = self._take()
        try:
            yield decoder
        finally:
            if len(self._idle) > 2 * self.size:
                decoder.close()
            else:
                self._idle.append(decoder)

    def _take(self) -> Child:
        try:
            while not (decoder := self._idle.pop()).alive:
                decoder.close()
        except IndexError:
            return Child(DECODER_PROCESS)
        return decoder
