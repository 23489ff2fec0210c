"""A TCP proxy in front of the run's own S3 server, which can be told to misbehave."""

import asyncio
import random
from contextlib import closing, contextmanager, suppress

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
REFUSAL = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(SLOW_DOWN), SLOW_DOWN)


class Proxy:
    def __init__(self, upstream_port, seed):
        self._upstream_port = upstream_port
        self._chance = random.Random(seed)
        self._mood = None

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    @contextmanager
    def misbehaving(self, mood):
        """`refuse` answers 503; `stall` holds all bytes, and delivers them late; `cut` breaks some connections off.

        `away` breaks every request for the service's own files, and `hang` holds those for the folder `hangs`.
        """
        self._mood = mood
        try:
            yield
        finally:
            self._mood = None

    async def _serve(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError), closing(to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            await asyncio.gather(self._pump(from_client, to_server, to_client), self._pump(from_server, to_client))

    async def _pump(self, source, sink, asker=None):
        with suppress(OSError), closing(sink):
            while data := await source.read(2**16):
                request = data.partition(b"\r\n")[0] if asker else b""
                while self._mood == "stall" or (self._mood == "hang" and b"/hangs/" in request):
                    await asyncio.sleep(0.05)
                if self._mood == "away" and b"/store/" in request:
                    break
                if self._mood == "refuse" and asker:
                    asker.write(REFUSAL)
                    break
                if self._mood == "cut" and self._chance.random() < 0.25:
                    sink.write(data[: len(data) // 2])
                    break
                sink.write(data)
                await sink.drain()
