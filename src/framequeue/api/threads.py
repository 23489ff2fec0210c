"""The threads in which requests wait for Redis, for the store, and for callers' own buckets and folders."""

import asyncio
import copy
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from redis import RedisError

from framequeue.jobs.errors import PassingError

STALL_SECONDS = 2
CALLS_A_KEY = 8

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Line(ThreadPoolExecutor):
    """When a call times out, those in line behind it fail too. Each would otherwise wait for all the others' turns.

    So it is only for what every key depends on: Redis, and the service's own store.
    """

    _stall: tuple[float, Exception] | None = None

    def submit(
        self, call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        joined = time.monotonic()

        def take_turn() -> Result:
            if (stall := self._stall) and stall[0] > joined:
                raise copy.copy(stall[1])
            began = time.monotonic()
            try:
                return call(*args, **kwargs)
            except (PassingError, RedisError) as error:
                if time.monotonic() - began > STALL_SECONDS:
                    # The store's own message names a file, which may be another key's.
                    shared = PassingError("storage_unavailable", "the store does not answer")
                    self._stall = time.monotonic(), copy.copy(error) if isinstance(error, RedisError) else shared
                raise

        return super().submit(take_turn)


_store = Line(32, "store")


async def in_store_thread(
    call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Apart from the loop's own threads, so that a stalled store holds up no request that needs only Redis."""
    return await asyncio.wrap_future(_store.submit(call, *args, **kwargs))


class Allowances:
    """Bounds each key's calls to places of its own choosing, so that one which stalls holds up no other key."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(64 * CALLS_A_KEY, "places")  # It starts only those that are needed.
        # By key, and kind of call.
        self.turns: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_A_KEY)
        )
