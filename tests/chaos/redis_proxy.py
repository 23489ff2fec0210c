"""A proxy between the roles and the run's own Redis, which can lose the replies to commands that have run."""

import asyncio
import random
import threading
from contextlib import closing, contextmanager, suppress

LOST_SHARE = 0.3


class RedisProxy:
    """It has a thread of its own, since the roles need it until they have stopped."""

    def __init__(self, socket_path, seed):
        self._socket_path = socket_path
        self._chance = random.Random(seed)
        self._is_losing = False
        self.lost_claims = 0  # Lost replies that had jobs in them.
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        server = asyncio.run_coroutine_threadsafe(asyncio.start_server(self._serve, "127.0.0.1", 0), loop).result()
        self.url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    @contextmanager
    def losing_replies(self):
        """Some connections break between a script's run and its reply."""
        self._is_losing = True
        try:
            yield
        finally:
            self._is_losing = False

    async def _serve(self, from_role, to_role):
        request = b""

        async def ask():
            nonlocal request
            with suppress(OSError), closing(to_redis):
                while data := await from_role.read(2**16):
                    request = request or data
                    to_redis.write(data)
                    await to_redis.drain()

        async def answer():
            nonlocal request
            with suppress(OSError), closing(to_role):
                while reply := await from_redis.read(2**16):
                    if self._is_losing and b"EVALSHA" in request and self._chance.random() < LOST_SHARE:
                        self.lost_claims += b"\r\nclaim\r\n" in request and b'"inputs"' in reply
                        return
                    request = b""
                    to_role.write(reply)
                    await to_role.drain()

        with suppress(OSError), closing(to_role):
            from_redis, to_redis = await asyncio.open_unix_connection(self._socket_path)
            await asyncio.gather(ask(), answer())
