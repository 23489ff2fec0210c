"""Every thread is started here or by an executor, so that none ends unnoticed."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)


Result = TypeVar("Result")

_idle: list[SimpleQueue[Callable[[], None]]] = []


class ThreadGroup:
    """The loops that a role cannot do without. With one missing it would look healthy, so the end of any ends the role.

    `stop_role` is called whenever a loop ends, in that loop's thread, and after `fault` is set if the loop raised.
    """

    def __init__(self, stop_role: Callable[[], object]) -> None:
        self._stop_role = stop_role
        self.fault: BaseException | None = None  # The first.

    def start(self, loop: Callable[..., object], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                loop(*arguments)
            except BaseException as error:
                self.fail(error)
            else:
                self._stop_role()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    @asynccontextmanager
    async def running(self, *loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Runs loops as tasks of the current event loop, and cancels them after the block."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self.fail(task.exception())

        tasks = [asyncio.create_task(loop) for loop in loops]
        for task in tasks:
            task.add_done_callback(ended)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def fail(self, error: BaseException | None) -> None:
        self.fault = self.fault or error
        self._stop_role()

    def raise_fault(self) -> None:
        """For the role to call once it has stopped, so that it exits with the cause."""
        if self.fault:
            raise self.fault


def in_background(work: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Starts work that comes to an end, on an idle thread or a new one. The caller must look at the future.

    Unlike an executor's thread, one that is stuck does not keep the process from exiting.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    inbox.put(run)
    return future


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)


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
