"""The threads that a role cannot do without, and the one that answers its signals."""

import logging
import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)


class ThreadGroup:
    """A role with a part missing would look healthy and do nothing, so the end of any part must end the role.

    `stop_role` is called whenever a part ends, in that part's thread, and after `fault` is set if the part raised.
    """

    def __init__(self, stop_role: Callable[[], object]) -> None:
        self._stop_role = stop_role
        self.fault: BaseException | None = None  # The first.

    def start(self, part: Callable[..., object], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                part(*arguments)
            except BaseException as error:
                self.fault = self.fault or error
            self._stop_role()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def raise_fault(self) -> None:
        """For the role to call once it has stopped, so that it exits with the cause."""
        if self.fault:
            raise self.fault


def on_stop_signals(handle: Callable[[int], object]) -> None:
    """Calls `handle` with each SIGINT and SIGTERM, in order, in a thread where it may take locks.

    A handler interrupts the main thread anywhere, even in another handler, so it would wait for ever for a lock that
    the code under it holds. `SimpleQueue.put` is made to be safe there.
    """
    received: SimpleQueue[int] = SimpleQueue()

    def answer() -> None:
        while True:
            try:
                handle(received.get())
            except Exception:
                log.exception("could not act on a signal")

    threading.Thread(target=answer, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.put(number))
