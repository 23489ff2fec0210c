"""One caller's connections, or its stalled bucket, against the other callers."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from framequeue.processes import python_command
from tests.api.test_keys import new_key, with_key
from tests.support.inputs import RED, picture
from tests.support.servers import Api, Site, eventually, free_port

CROWD = 1100
WAYS_TO_LINGER = {
    "idle": "",
    "slow headers": "GET /v1/jobs HTTP/1.1\r\nHost: local",
    "refused, and still sending": "POST /v1/jobs HTTP/1.1\r\nContent-Length: 999\r\n\r\n{{",
    "slow body": "POST /v1/jobs HTTP/1.1\r\nAuthorization: {key}\r\nContent-Length: 999\r\n\r\n{{",
    "long poll": "GET /v1/jobs/{id} HTTP/1.1\r\nAuthorization: {key}\r\nPrefer: wait=600\r\n\r\n",
    "events": "GET /v1/jobs/{id}/events HTTP/1.1\r\nAuthorization: {key}\r\n\r\n",
    "thumbnails": "GET /v1/jobs/{id}/thumbnail HTTP/1.1\r\nAuthorization: {key}\r\n\r\n",
}


def limited(site, role, ulimit):
    port = free_port()
    command = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *python_command("framequeue", role, f"--port={port}")]
    operator = with_key(Api(f"http://127.0.0.1:{port}"), "sesame")
    operator.process, operator.site = site.spawn(command), site
    eventually(lambda: operator.get("/healthz").is_success, alive=operator.process)
    return operator


def connect(api, opened, text):
    connection = opened.enter_context(socket.create_connection((api.base_url.host, api.base_url.port), 20))
    with suppress(ConnectionError):
        connection.sendall(text.encode())
    return connection


def heard(connection):
    """What has arrived so far; None if it has been closed without a word."""
    connection.setblocking(False)
    try:
        return connection.recv(2**16) or None
    except BlockingIOError:
        return b""
    except ConnectionError:
        return None


@pytest.fixture(scope="module", autouse=True)
def room_for_the_crowd():
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (max(soft, min(hard, 4 * CROWD)), hard))


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    """Of an API whose hard limit is 1,024 descriptors."""
    with Site(tmp_path_factory.mktemp("crowding"), key="sesame").start_valkey() as site:
        yield (operator := limited(site, "api", "-n 1024"))
        operator.process.ask_to_stop(signal.SIGKILL)  # It would wait for the thumbnails.


@pytest.mark.parametrize("way", WAYS_TO_LINGER)
def test_a_crowd_of_connections_locks_nobody_out(operator, way):
    number = list(WAYS_TO_LINGER).index(way)
    loud, quiet = new_key(operator, f"loud{number}"), new_key(operator, f"quiet{number}")
    its_job, own_job = loud.submit(picture()), quiet.submit("a")
    with ExitStack() as opened:
        poll = WAYS_TO_LINGER["long poll"].format(key=quiet.headers["Authorization"], id=own_job["id"])
        waiting = connect(operator, opened, poll)
        quiet.job(own_job)
        text = WAYS_TO_LINGER[way].format(key=loud.headers["Authorization"], id=its_job["id"])
        crowd = [connect(operator, opened, text) for _ in range(CROWD)]

        for client in (quiet, loud):
            newcomer = Api(operator.base_url, headers=client.headers)
            newcomer.timeout = 20
            assert newcomer.submit(picture())["status"] == "queued"
        quiet.post(f"/v1/jobs/{own_job['id']}/cancel")
        assert waiting.recv(2**16).startswith(b"HTTP/1.1 200")
        if way in ("slow body", "long poll"):
            assert any(b"too_many_connections" in (heard(connection) or b"") for connection in crowd)
        assert operator.site.redis().info("clients")["connected_clients"] < 100


def test_serve_starts_a_worker_under_a_crowd_that_came_at_once(site):
    site.values["key"] = "sesame"
    operator = limited(site, "serve", "-n 1024")
    with ExitStack() as opened:
        (server := psutil.Process(operator.process.pid)).send_signal(signal.SIGSTOP)
        try:
            for _ in range(CROWD):
                connect(operator, opened, "")
        finally:
            server.send_signal(signal.SIGCONT)
        assert with_key(operator, "sesame").run(picture())["result"]["seen"] == [[RED]]


def test_a_soft_limit_is_raised(site):
    site.values["key"] = "sesame"
    operator = limited(site.start_valkey(), "api", "-Sn 1024")
    with ExitStack() as opened:
        crowd = [connect(operator, opened, "") for _ in range(CROWD)]
        assert with_key(operator, "sesame").get("/v1/jobs").is_success
        assert {heard(connection) for connection in crowd} == {b""}


def test_one_key_s_stalled_bucket_fails_no_other_key(site):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(40) as pool:
        site.values.update(input_s3_endpoint_url=f"http://127.0.0.1:{silent.getsockname()[1]}", s3_timeout=1.5)
        site.values.update(input_s3_access_key="user", input_s3_secret_key="password", input_s3_region="us-east-1")
        site.values.update(key="sesame")
        operator = with_key(api := site.start_valkey().listen("api"), "sesame")
        loud, quiet = new_key(operator, "loud", write=["s3://private"]), new_key(operator, "quiet")
        job, over = quiet.submit("a"), threading.Event()
        calls = [
            ("/v1/search", {"out": "s3://private/out", "query": {"text": "a"}}),
            ("/v1/batches", {"task": "echo", "source": "s3://private/in/", "out": "s3://private/out"}),
        ]
        stalled = [pool.submit(loud.post, path, json=body) for path, body in calls * 20]
        for call in stalled:
            call.add_done_callback(lambda _: over.set())
        answered = 0
        while not over.is_set():
            assert quiet.job(job)["status"] == "queued"
            answered += 1
        first = next(call.result() for call in stalled if call.done())
        assert (first.status_code, "s3://private" in first.text, answered > 1) == (503, True, True)
        api.process.ask_to_stop(signal.SIGKILL)
