"""The threads in which requests wait for the store, and for callers' own buckets and folders."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from framequeue.schema.errors import TransientError

STALL_SECONDS = 2
CALLS_A_KEY = 8

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class FailFastPool(ThreadPoolExecutor):
    """For the service's own store. When a call times out, those that wait behind it fail with it."""

    _stalled_at = 0.0

    def submit(
        self, call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        joined = time.monotonic()

        def take_turn() -> Result:
            if self._stalled_at > joined:  # The first call's message names a file, which may be another key's.
                raise TransientError("storage_unavailable", "the store does not answer")
            began = time.monotonic()
            try:
                return call(*args, **kwargs)
            except TransientError:
                if time.monotonic() - began > STALL_SECONDS:
                    self._stalled_at = time.monotonic()
                raise

        return super().submit(take_turn)


_store = FailFastPool(32, "store")


async def in_store_thread(
    call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    return await asyncio.wrap_future(_store.submit(call, *args, **kwargs))


class Allowances:
    """Bounds each key's calls to locations of its own choosing, so that one which stalls holds up no other key."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(64 * CALLS_A_KEY, "locations")  # It starts only those that are needed.
        # By key, and kind of call.
        self.turns: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_A_KEY)
        )
