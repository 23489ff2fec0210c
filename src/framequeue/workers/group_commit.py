"""Group commit: writes that arrive while one sync is under way share the next."""

import queue
from collections.abc import Callable
from typing import Generic, TypeVar

from framequeue.threads import ThreadGroup

Item = TypeVar("Item")
LARGEST_GROUP = 512


class GroupCommit(Generic[Item]):
    """Calls `handle` in a thread with whatever has been added. It never waits for a group to fill."""

    def __init__(self, handle: Callable[[list[Item]], None], threads: ThreadGroup) -> None:
        self._handle = handle
        self._items: queue.SimpleQueue[list[Item]] = queue.SimpleQueue()
        threads.start(self._run)

    def add(self, *items: Item) -> None:
        self._items.put(list(items))

    def _run(self) -> None:
        while True:
            group = self._items.get()
            while len(group) < LARGEST_GROUP and not self._items.empty():
                group += self._items.get()
            if group:
                self._handle(group)
