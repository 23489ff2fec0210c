"""The connections to Redis, on which operations run."""

import asyncio
import time
from contextlib import suppress
from typing import Any, NamedTuple

import redis
import redis.asyncio
import redis.asyncio.retry
from redis.backoff import NoBackoff
from redis.retry import Retry

from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from framequeue.state.errors import RedisError, UnsafeRedis
from framequeue.state.redis_checks import DEMOTED, find_problem
from framequeue.state.script import Operation, Reply, script_text

SOCKET_TIMEOUT = 5
TIMEOUTS: dict[str, Any] = {"socket_timeout": SOCKET_TIMEOUT, "socket_connect_timeout": SOCKET_TIMEOUT}
QUIET_SECONDS = 3  # The longest that a blocking read waits, which must be under the timeout.
ASYNC_CONNECTIONS = 32


class Memory(NamedTuple):
    used: int
    limit: int  # 0 if there is none.


class State:
    """Any thread may call `run`. Only one event loop may call `run_async`. Both raise `RedisError` in an outage."""

    def __init__(self, settings: Settings) -> None:
        self.url = settings.redis_url
        self._may_forget = settings.redis_may_forget
        # One more try, on a new connection, covers one that has gone stale or leads to a former primary.
        retry = (NoBackoff(), 1, (redis.ConnectionError, *DEMOTED))
        self.client: Any = redis.Redis.from_url(self.url, retry=Retry(*retry), **TIMEOUTS)
        self.async_client: Any = redis.asyncio.Redis.from_url(
            self.url, retry=redis.asyncio.retry.Retry(*retry), **TIMEOUTS
        )
        text = script_text(settings)
        texts = {True: f"#!lua\n{text}", False: f"#!lua flags=allow-oom\n{text}"}  # By `Operation.is_admission`.
        self._scripts = {admits: self.client.register_script(text) for admits, text in texts.items()}
        self._async_scripts = {admits: self.async_client.register_script(text) for admits, text in texts.items()}
        self._connections = asyncio.Semaphore(ASYNC_CONNECTIONS)
        self._timed_out_at = 0.0
        self._is_checked = False
        with suppress(redis.ConnectionError, redis.TimeoutError):  # Then it is checked when it first answers.
            self._check()

    def _check(self) -> None:
        if problem := find_problem(self.client, may_forget=self._may_forget):
            raise UnsafeRedis(problem)
        self._is_checked = True

    def run(self, operation: Operation[Reply]) -> Reply:
        if not self._is_checked:
            self._check()
        try:
            return operation.decode(self._scripts[operation.is_admission](args=operation.encoded))
        except redis.TimeoutError:
            # If its host has vanished, each idle connection would cost another call the whole timeout.
            self.client.connection_pool.disconnect(inuse_connections=False)
            raise

    async def run_async(self, operation: Operation[Reply]) -> Reply:
        """When a call times out, those that wait for a connection fail with it, and do not each wait as long again."""
        began = time.monotonic()
        async with self._connections:
            if self._timed_out_at > began:
                raise redis.TimeoutError("Redis does not answer")
            try:
                if not self._is_checked:
                    await asyncio.to_thread(self._check)
                reply = await self._async_scripts[operation.is_admission](args=operation.encoded)
            except redis.TimeoutError:
                self._timed_out_at = time.monotonic()
                await self.async_client.connection_pool.disconnect(inuse_connections=False)
                raise
        return operation.decode(reply)

    async def close_async(self) -> None:
        """Call it before the event loop ends."""
        await self.async_client.aclose()

    def memory(self) -> Memory:
        facts = self.client.info("memory")
        return Memory(facts["used_memory"], facts.get("maxmemory", 0))

    def has_second_copy(self) -> bool:
        """On its disk, or on a replica."""
        facts = self.client.info()
        return bool(facts.get("aof_enabled") or facts.get("connected_slaves"))


def connect_now(settings: Settings) -> State:
    """For a command, which has no reason to wait for Redis."""
    state = State(settings)
    try:
        state.client.ping()
    except RedisError as error:
        raise SetupError(f"the Redis of FRAMEQUEUE_REDIS_URL does not answer: {error}") from error
    return state


def answers(url: str) -> bool:
    """Whether a server there has started, and has loaded its data."""
    with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0)) as client, suppress(redis.ConnectionError):
        return bool(client.ping())
    return False
