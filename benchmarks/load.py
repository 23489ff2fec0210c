"""A closed-loop HTTP load that costs the shared cores almost nothing: bodies are built beforehand."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx


class Post(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str]

    @classmethod
    def of(cls, path: str, **options) -> "Post":
        request = httpx.Request("POST", f"http://127.0.0.1{path}", **options)
        return cls(path, request.read(), {name: value for name, value in request.headers.items() if name != "host"})


def send_all(port: int, posts: list[Post], clients: int, expect: bytes) -> tuple[float, list[float]]:
    """Requests a second, and each request's seconds. Every reply must contain `expect`."""
    left = iter(posts)

    def client() -> list[float]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=180)
        seconds = []
        for post in left:
            began = time.perf_counter()
            connection.request("POST", post.path, post.body, post.headers)
            reply = connection.getresponse().read()
            seconds.append(time.perf_counter() - began)
            if expect not in reply:
                raise RuntimeError(f"unexpected reply: {reply[:300]!r}")
        connection.close()
        return seconds

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        seconds = [x for future in [pool.submit(client) for _ in range(clients)] for x in future.result()]
    return len(posts) / (time.perf_counter() - began), seconds
