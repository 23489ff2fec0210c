"""Runs the clients' shared coroutines with no event loop. Over a blocking connection, none of them ever suspends."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import TypeVar

Result = TypeVar("Result")


def finish(work: Awaitable[Result]) -> Result:
    try:
        next(work.__await__())
    except StopIteration as end:
        result: Result = end.value
        return result
    raise TypeError("Client cannot wait for asyncio; use AsyncClient")


def iterate(items: AsyncGenerator[Result]) -> Generator[Result]:
    try:
        while True:
            # A loop that runs in this thread would adopt each generator that starts here, and close it when it ends.
            hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(None, None)
            try:
                item = finish(anext(items))
            except StopAsyncIteration:
                return
            finally:
                sys.set_asyncgen_hooks(*hooks)
            yield item
    finally:
        finish(items.aclose())
