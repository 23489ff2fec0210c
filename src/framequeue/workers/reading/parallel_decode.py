"""Decodes the files of one job side by side, into one memory and in their order."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import BinaryIO, TypeVar

from framequeue.sandbox.child import shared_memory
from framequeue.sandbox.messages import check_pixels_shown
from framequeue.threads import in_background

Result = TypeVar("Result")


def decode_in_parallel(
    reads: Sequence[Callable[[BinaryIO], Result]], memory: BinaryIO, at_once: int
) -> Generator[Result]:
    """Each read appends pixels to the memory that it is given. The first to fail, by their order, raises."""
    if min(len(reads), at_once) < 2:
        yield from (read(memory) for read in reads)
        return
    running: deque[tuple[Future[Result], BinaryIO]] = deque()

    def take() -> Result:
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
            running.append((in_background(read, own), own))
            if len(running) == at_once:
                yield take()
        while running:
            yield take()
    finally:
        for future, own in running:
            future.add_done_callback(partial(_close, own))


def _close(memory: BinaryIO, _: object) -> None:
    memory.close()
