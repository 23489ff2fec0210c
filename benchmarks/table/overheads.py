"""What the service costs apart from its models: the queue, a start, and standing idle."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import queue
from benchmarks.batches import cpu_seconds
from benchmarks.load import post, send_all
from benchmarks.table.inputs import WORDS, Inputs
from benchmarks.table.rows import Row
from tests.support.servers import Site

INTAKE_JOBS, INTAKE_CLIENTS = 20_000, 64
STARTS, IDLE_SECONDS = 3, 30


def _intake(name: str, inputs: list[dict]) -> Row:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), max_rate=10**9).start_valkey() as site:
        api = site.listen("api")
        posts = [post("/v1/jobs", json={"task": "embed", "inputs": [given]}) for given in inputs]
        pids = (api.process.pid, site.valkey.process.pid)
        before = [*map(cpu_seconds, pids)]
        send_all(api.base_url.port, posts, INTAKE_CLIENTS, b'"queued"')
        ours, valkey = (cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True))
    rate = {"": len(posts) / (ours + valkey)}
    return Row(f"Intake of {name}, synced", "jobs/s a core", rate, ceilings={"Valkey alone": len(posts) / valkey})


def queueing(inputs: Inputs) -> Iterator[Row]:
    texts = inputs.texts(INTAKE_JOBS, 6)
    yield _intake("texts", [{"text": text} for text in texts])
    roots = ("s3://photos", "https://example.com/photos")
    yield _intake("addresses", [{"url": f"{roots[n % 2]}/{x.replace(' ', '-')}.jpg"} for n, x in enumerate(texts)])
    ours, celery = queue.on_a_new_site(queue.backlog), queue.on_a_new_site(queue.plain_celery)
    pool = max(celery, key=celery.get)
    yield Row("A backlog, no model", "jobs/s", {"": ours.pop(queue.DRAINED)}, {f"Celery, {pool} pool": celery[pool]})
    for name, milliseconds in ours.items():
        yield Row(name, "ms", {"": milliseconds})


def _scheduled_seconds(pid: int) -> float:
    """As the scheduler counts them, since `cpu_times` moves in steps of 10 ms."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    files = [file for process in family for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def starting(inputs: Inputs) -> Iterator[Row]:
    """With the default models, none of them named at the start."""
    photo = inputs.web_photos[0]
    for task, params in {"embed": {}, "classify": {"labels": WORDS[:4]}, "caption": {"max_new_tokens": 1}}.items():
        seconds = []
        with tempfile.TemporaryDirectory() as folder:
            for start in range(1 + STARTS):
                with Site(Path(folder)) as site:
                    began = time.perf_counter()
                    api = site.listen("serve")
                    job = api.finished(api.submit(photo, task=task, params=params), 1800)
                    seconds.append(time.perf_counter() - began)
                    assert job["status"] == "succeeded", job
                    if (task, start) == ("embed", STARTS):
                        time.sleep(3)
                        before = _scheduled_seconds(api.process.pid)
                        time.sleep(IDLE_SECONDS)
                        share = (_scheduled_seconds(api.process.pid) - before) / IDLE_SECONDS
                        yield Row("Idle `serve`, with a model loaded", "% of a core", {"": 100 * share})
        yield Row(f"A second start, to the result of `{task}`", "s", {"": statistics.median(seconds[1:])})
