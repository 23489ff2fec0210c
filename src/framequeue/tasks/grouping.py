"""Group commit: writes that arrive while one sync is under way share the next."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")
LARGEST_GROUP = 512


class Grouper(Generic[Item]):
    """Calls `handle` in a thread with whatever has been added. It never waits for a group to fill."""

    def __init__(self, handle: Callable[[list[Item]], None]) -> None:
        self._handle = handle
        self._items: queue.SimpleQueue[list[Item] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="grouper", daemon=True)
        self._thread.start()

    def add(self, *items: Item) -> None:
        self._items.put(list(items))

    def close(self, patience: float) -> None:
        """Gives what is still waiting that long to be handled."""
        self._items.put(None)
        self._thread.join(patience)

    def _run(self) -> None:
        while (more := self._items.get()) is not None:
            group = more
            while len(group) < LARGEST_GROUP and not self._items.empty():
                if (more := self._items.get()) is None:
                    self._items.put(None)
                    break
                group += more
            if group:
                self._handle(group)
