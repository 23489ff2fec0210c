"""A webhook receiver on loopback that keeps what it gets."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from framequeue.schema.job import new_id
from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from tests.support.servers import eventually

HANG = "hang"


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at: float

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def event(self):
        return json.loads(self.body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class Receiver:
    """`answer(post)` gives a status, a status with headers and a body, or HANG."""

    def __init__(self, answer=lambda post: 204, port=0):
        self.answer = answer
        self.posts, self.taken = [], []
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                length = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(length)) == length:
                    with suppress(OSError):
                        receiver._reply(self, Post(self.path, dict(self.headers), body, time.time()))

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", port), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _reply(self, request, post):
        self.posts.append(post)
        answer = self.answer(post)
        if answer == HANG:
            self._closed.wait()
            return
        status, headers, body = (answer, {}, b"") if isinstance(answer, int) else answer
        if status // 100 == 2:
            self.taken.append(post)
        request.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(body)

    def about(self, subject, type=None):
        """The first delivery that it has taken for a job or a batch."""

        def matches(post):
            return post.event["data"]["id"] == subject["id"] and type in (None, post.event["type"])

        return eventually(lambda: next(filter(matches, self.taken), None))


def delivery_of(api, subject, check=lambda delivery: True):
    def find():
        deliveries = api.get("/v1/webhooks/deliveries?limit=1000").json()["deliveries"]
        return next((x for x in deliveries if x["subject"] == subject["id"] and check(x)), None)

    return eventually(find)


def end_jobs(records, urls, outcome=b'{"result":{},"media":[]}'):
    """A job for each webhook, committed as a worker would. Gives their ids."""
    jobs = [NewJob(new_id(), "echo", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", webhook=url) for url in urls]
    records.submit(jobs)
    records.commit([Outcome(claim, "succeeded", outcome) for claim in records.claim("m", len(jobs), 2).claims])
    return {job.id for job in jobs}
