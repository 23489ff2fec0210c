"""Decodes the files of one job side by side, into one memory and in their order."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import BinaryIO, TypeVar

from framequeue.workers.child import shared_memory
from framequeue.workers.pieces import check_pixels_shown
from framequeue.workers.threads import Threads

Read = TypeVar("Read")

_threads = Threads()


def gather(reads: Sequence[Callable[[BinaryIO], Read]], memory: BinaryIO, at_once: int) -> Generator[Read]:
    """Each read appends pixels to the memory that it is given. The first to fail, by their order, raises."""
    if min(len(reads), at_once) < 2:
        yield from (read(memory) for read in reads)
        return
    running: deque[tuple[Future[Read], BinaryIO]] = deque()

    def take() -> Read:
        future, own = running.popleft()
        with own:
            result = future.result()
            check_pixels_shown((memory.seek(0, os.SEEK_END) + own.seek(0, os.SEEK_END)) // 3)
            own.seek(0)
            shutil.copyfileobj(own, memory)
        return result

    try:
        for read in reads:
            own = shared_memory()
            running.append((_threads.submit(partial(read, own)), own))
            if len(running) == at_once:
                yield take()
        while running:
            yield take()
    finally:
        for future, own in running:
            future.add_done_callback(partial(_close, own))


def _close(memory: BinaryIO, _: object) -> None:
    memory.close()
