"""Faults that the chaos run meets seldom or never. Each must end with no operator's help."""

import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from framequeue.schema.errors import TransientError
from framequeue.storage.blobs import Blobs
from tests.chaos.disks import UNSHARE, filled, may_mount, mounted
from tests.chaos.rig import ROOT
from tests.support.inputs import GREEN, picture
from tests.support.servers import Site, eventually

TEXT = {"task": "echo", "inputs": [{"text": "a" * 20_000}]}


def refused(reply):
    return reply.status_code == 503 and "Retry-After" in reply.headers


def test_roles_that_start_on_a_full_redis_drain_it_and_make_room(site):
    api = site.start_valkey().listen("api")
    site.redis().config_set("maxmemory", site.redis().info("memory")["used_memory"] + 3_000_000)
    jobs = []
    while (reply := api.post("/v1/jobs", json=TEXT)).is_success:
        jobs.append(reply.json())
    assert refused(reply) and len(jobs) > 50
    worker = site.start("worker", "--model", "echo")
    eventually(lambda: api.job(jobs[-1])["finished_at"], alive=worker)
    assert refused(api.post("/v1/jobs", json=TEXT))
    site.start("dispatcher")
    eventually(lambda: api.post("/v1/jobs", json=TEXT).is_success)
    assert all(api.finished(job)["result"]["seen"] == ["a" * 20_000] for job in jobs)
    assert worker.exit_code is None


@pytest.mark.timeout(60)
def test_a_connection_that_breaks_inside_100_continue_is_a_passing_fault(site):
    def answer_half():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(2**16)
                    connection.sendall(b"HTTP/1.1 100 Continue\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_half, daemon=True).start()
        site.values.update(storage_url="s3://ours", s3_endpoint_url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        site.values.update(s3_access_key="user", s3_secret_key="password", s3_region="us-east-1")
        with pytest.raises(TransientError):
            Blobs(site.settings).put("results/a", b"a")


def serve_through_a_full_disk(folder):
    with mounted(folder, 16), Site(folder, lease_seconds=2) as site:
        api = site.listen("serve", "--model", "echo")
        jobs = [api.run(picture(GREEN))]
        with filled(folder):
            assert refused(api.post("/v1/jobs", data={"task": "echo"}, files={"file": picture()}))
            for _ in range(30):
                assert refused(api.post("/v1/jobs", json=TEXT))
        eventually(lambda: api.post("/v1/jobs", json=TEXT).is_success, alive=api.process)
        jobs.append(api.run(picture(GREEN)))
        assert [api.job(job)["result"]["seen"] for job in jobs] == [[[GREEN]]] * 2


@pytest.mark.slow
def test_serve_outlasts_a_full_disk():
    if not may_mount():
        pytest.skip("this system allows no mount namespace")
    subprocess.run([*UNSHARE, sys.executable, "-m", __name__], cwd=ROOT, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        serve_through_a_full_disk(Path(folder))
