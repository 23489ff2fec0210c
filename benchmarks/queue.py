"""The cost of the queue itself, with a model that does nothing and every write synced.

`make bench` takes its rates from here. `python -m benchmarks.queue` prints the API's memory.
"""

import importlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.load import post, send_all
from framequeue.models import sample_pictures
from tests.support.servers import Site, eventually
from tests.support.state import Records

BACKLOG, CELERY_BACKLOG, LONE_JOBS = 30_000, 5000, 200
DRAINED = "jobs/s"
WAIT = {"Prefer": "wait=30"}
TEXT_JOB = {"task": "nothing", "inputs": [{"text": "a"}]}


def sync_milliseconds(folder: Path) -> float:
    with (folder / "sync").open("wb", buffering=0) as file:
        began = time.perf_counter()
        for _ in range(100):
            file.write(b"x" * 200)
            os.fsync(file.fileno())
    return (time.perf_counter() - began) * 10


def backlog(site: Site) -> dict[str, float]:
    api = site.listen("api")
    send_all(api.base_url.port, [post("/v1/jobs", json=TEXT_JOB)] * BACKLOG, 16, b'"queued"')
    last = api.submit("a", task="nothing")
    site.start("worker", "--model", "nothing")
    api.finished(last, wait=300)
    records = Records(site.settings).newest(BACKLOG + 1)
    assert {record.status for record in records} == {"succeeded"}
    began = min(record.started for record in records)
    ended = max(record.finished for record in records)
    figures = {DRAINED: len(records) / (ended - began) * 1e6}

    picture = io.BytesIO()
    Image.fromarray(sample_pictures((640, 480), 1)[0]).save(picture, "JPEG")
    lone = {
        "text": post("/v1/jobs", json=TEXT_JOB, headers=WAIT),
        "640x480 JPEG": post("/v1/jobs", data={"task": "nothing"}, files={"file": picture.getvalue()}, headers=WAIT),
    }
    for name, request in lone.items():
        seconds = send_all(api.base_url.port, [request] * LONE_JOBS, 1, b'"succeeded"').seconds
        figures[f"A lone {name}, no model, median"] = statistics.median(seconds) * 1000
        figures[f"A lone {name}, no model, 99th percentile"] = statistics.quantiles(seconds, n=100)[-1] * 1000
    return figures


def plain_celery(site: Site) -> dict[str, float]:
    os.environ["PLAIN_CELERY_URL"] = site.valkey.url.replace("unix://", "redis+socket://")
    peer = importlib.import_module("benchmarks.peers.plain_celery")
    figures = {}
    for pool in ("solo", "prefork", "threads"):
        ids = [peer.app.send_task("nothing", ["a"]).id for _ in range(CELERY_BACKLOG)]
        command = [sys.executable, "-m", "celery", "-q", "-A", peer.__name__, "worker", "-P", pool, "-l", "ERROR"]
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        variables = site.environment | {"C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
        worker = site.spawn(command + quiet, env=variables, stdout=subprocess.DEVNULL)
        times = []
        for id in reversed(ids):
            done = eventually(lambda id=id: peer.app.backend.get_task_meta(id).get("date_done"), 300)
            times.append(datetime.fromisoformat(str(done)).timestamp())
        worker.ask_to_stop()
        worker.stop(patience=10)
        figures[pool] = len(times) / (max(times) - min(times))
    return figures


def memory(site: Site) -> dict[str, float]:
    api = site.listen("api")
    api.get("/v1/models")
    idle = psutil.Process(api.process.pid).memory_info().rss
    with (site.folder / "large").open("w+b") as file:
        file.truncate(2 * 10**9)
        began = time.perf_counter()
        api.post("/v1/jobs", data={"task": "nothing"}, files={"file": file}).raise_for_status()
    seconds = time.perf_counter() - began
    peak = int(Path(f"/proc/{api.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {
        "idle API, MB": idle / 1e6,
        "added by a 2 GB upload, MB": (peak - idle) / 1e6,
        "that upload, MB/s": 2000 / seconds,
    }


def on_a_new_site(measure: Callable[[Site], dict[str, float]]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), max_rate=10**9).start_valkey() as site:
        return measure(site)


def main() -> None:
    for name, value in on_a_new_site(memory).items():
        print(f"{name:32}{value:10.1f}")


if __name__ == "__main__":
    main()
