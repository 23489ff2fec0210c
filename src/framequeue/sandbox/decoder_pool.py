"""A pool of decoder processes. One that crashes or hangs is dropped, and the next job starts another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from queue import SimpleQueue

from framequeue.sandbox.child import Child
from framequeue.sandbox.remote_file import Waiting

DECODER_PROCESS = "framequeue.sandbox.decoder_process"


class _Slots:
    """A semaphore. The standard one is written in Python, and is slow when hundreds of threads wait."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *_: object) -> None:
        self._free.put(None)


class DecoderPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # Long videos keep their decoders, so bulk work leaves one for live jobs.
        self._slots, self._bulk_slots = _Slots(size + 1), _Slots(size)
        self._remote_slots: dict[tuple[str, bool], _Slots] = {}
        self._idle: list[Child] = []

    def warm_up(self) -> None:
        self._idle.append(Child(DECODER_PROCESS))

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def borrow(self, *, live: bool) -> Iterator[Child]:
        with nullcontext() if live else self._bulk_slots, self._slots, self._decoder() as decoder:
            yield decoder

    @contextmanager
    def borrow_for_remote_file(self, key: str, waiting: Waiting, *, live: bool) -> Iterator[Child]:
        """A decoder stands still whenever the file's bucket does, so each key has slots of its own for these."""
        with ExitStack() as held:
            with waiting():
                held.enter_context(self._remote_slots.setdefault((key, live), _Slots(self.size)))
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
