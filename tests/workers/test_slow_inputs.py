"""Jobs whose files do not come hold up no others, and cost a worker only so much."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.inputs import GREEN, RED, Gate, picture
from tests.support.servers import Api, Site, eventually

WINDOW = 16
PATIENCE = 20  # Less than the 30 s after which a silent server is given up.
PICTURE = picture(size=(400, 400), format="BMP")


class Slow(ThreadingHTTPServer):
    """Serves a picture at any address, as a web server or a bucket would. Its name says what is held until `go`."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.go, self.held = threading.Event(), []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        go, span = self.server.go, self.headers["Range"]
        body = picture() if "large" not in self.path else PICTURE
        if "hangs" in self.path and (span or "large" not in self.path):
            self.server.held.append(self.path)
            go.wait()
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        with suppress(OSError):
            self.wfile.write(b'HTTP/1.0 200 OK\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % len(body))
            if "trickles" in self.path:
                self.server.held.append(self.path)
                while len(body) > 1 and not go.wait(1):
                    self.wfile.write(body[:1])
                    body = body[1:]
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = {"key": "secret", "allow_networks": "127.0.0.1/32", "ranged_read_bytes": 100_000, "lease_seconds": 5}
    settings |= {"s3_access_key": "user", "s3_secret_key": "password", "s3_region": "us-east-1"}
    with Slow() as server, Site(tmp_path_factory.mktemp("slow"), **settings).start_valkey() as site:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site.values["s3_endpoint_url"] = site.web = f"http://127.0.0.1:{server.server_port}"
        api = site.listen("api")
        api.headers["Authorization"] = "Bearer secret"
        site.server, site.process = server, psutil.Process(site.worker(api).pid)
        keys = (api.post("/v1/keys", json={"name": name, "read": ["s3://b"]}).json() for name in ("loud", "quiet"))
        site.loud, site.quiet = (Api(api.base_url, headers={"Authorization": f"Bearer {x['secret']}"}) for x in keys)
        eventually(lambda: site.quiet.get("/v1/jobs").is_success)
        yield site
        server.shutdown()


@contextmanager
def holding(server):
    server.go, server.held = threading.Event(), []
    try:
        yield server.held
    finally:
        server.go.set()


def seen(api, given):
    return api.finished(api.submit(given), PATIENCE)["result"]["seen"]


@pytest.mark.parametrize("address", ["{web}/hangs", "{web}/trickles", "s3://b/hangs", "s3://b/large-hangs"])
def test_other_jobs_pass_those_whose_files_do_not_come(service, address):
    loud, quiet = service.loud, service.quiet
    with holding(service.server) as held:
        jobs = [loud.submit({"url": address.format(web=service.web)}) for _ in range(64)]
        eventually(lambda: held)
        for given in (f"{service.web}/quick", "s3://b/quick", "s3://b/large"):
            assert seen(quiet, {"url": given}) == [[RED]]
        assert (seen(loud, "text"), seen(loud, picture(GREEN))) == (["text"], [[GREEN]])
        assert sum(loud.job(job)["status"] == "running" for job in jobs) <= 2 * WINDOW
    assert [(x["result"]["seen"], x["attempts"]) for x in map(loud.finished, jobs)] == [([[RED]], 1)] * 64


def test_a_key_cannot_pile_up_downloads_by_cancelling_their_jobs(service):
    loud, descriptors = service.loud, service.process.num_fds()
    with holding(service.server) as held:
        for _ in range(4):
            jobs = [loud.submit({"url": f"{service.web}/hangs"}) for _ in range(WINDOW)]
            assert seen(service.quiet, "text") == ["text"]
            loud.job(jobs[0], wait=1)  # Time to be claimed, and for the last round's end to be noticed.
            for job in jobs:
                loud.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
        assert WINDOW <= len(held) <= 2 * WINDOW
    eventually(lambda: service.process.num_fds() <= descriptors + 8)


def test_a_job_that_must_run_alone_waits_aside_and_still_runs_alone(service, tmp_path):
    loud, quiet, gate = service.loud, service.quiet, Gate(tmp_path)
    try:
        with holding(service.server) as held:
            service.process.suspend()
            jobs = [loud.submit({"url": f"{service.web}/hangs"}) for _ in range(2)]
            for job in jobs:
                service.redis().hset(f"fq:job:{job['id']}", "alone", 1)
            service.process.resume()
            eventually(lambda: len(held) == 2, PATIENCE)
            gate.hold(quiet)
            company = quiet.submit("company")
            eventually(lambda: quiet.job(company)["status"] == "running")
        loud.job(jobs[0], wait=1)  # Time to be decoded, if it did not wait.
    finally:
        gate.open()
    assert [loud.finished(job)["result"]["batch"] for job in jobs] == [1, 1]
