"""A closed-loop HTTP load that costs the shared cores almost nothing: requests are built beforehand."""

import asyncio
import re
import time
from typing import NamedTuple

import httpx
import uvloop


class Sent(NamedTuple):
    rate: float  # Requests a second.
    seconds: list[float]  # These two are in the order of the requests.
    replies: list[bytes]


def post(path: str, **options) -> bytes:
    """A whole request. `options` are httpx's."""
    request = httpx.Request("POST", f"http://127.0.0.1{path}", **options)
    headers = b"".join(b"%s: %s\r\n" % header for header in request.headers.raw)
    return b"POST %s HTTP/1.1\r\n%s\r\n%s" % (path.encode(), headers, request.read())


def send_all(port: int, posts: list[bytes], clients: int, expect: bytes) -> Sent:
    """Every reply must be a success that contains `expect`."""
    left, seconds, replies = iter(enumerate(posts)), [0.0] * len(posts), [b""] * len(posts)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, request in left:
            began = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            replies[number] = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            seconds[number] = time.perf_counter() - began
            if not (head.startswith(b"HTTP/1.1 2") and expect in replies[number]):
                raise RuntimeError(f"unexpected reply: {head[:12]!r} {replies[number][:600]!r}")
        writer.close()

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    began = time.perf_counter()
    uvloop.run(everyone())
    return Sent(len(posts) / (time.perf_counter() - began), seconds, replies)
