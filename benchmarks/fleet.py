"""How the rate grows with the number of workers, whose model only sleeps. Every write is synced.

Run with `python -m benchmarks.fleet`. It fails if 16 workers give less than 14 times the rate of one.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.sleeper import BATCH_SECONDS, Texts
from framequeue.catalog import load_catalog
from framequeue.schema.job import new_id
from framequeue.schema.request import Input, JobRequest
from framequeue.state import fleet
from framequeue.state.jobs import get, submit
from framequeue.tasks.queue import Queue
from framequeue.tasks.submission import new_job
from tests.support.servers import Site, eventually

WORKERS, LEAST_GAIN = 16, 14
RUN_SECONDS = 10
CATALOG = Path(__file__).with_name("sleeper.toml")


def rate(site: Site, queue: Queue, workers: int) -> float:
    """Jobs a second, from the first job's submission to the last one's end, with the workers idle at first."""
    for _ in range(workers - len(queue.state.run(fleet.overview()).workers)):
        site.start("worker", "--model", "sleeper")
    eventually(lambda: sum(x.state == "ready" for x in queue.state.run(fleet.overview()).workers) == workers, 300)
    request = JobRequest(task="sleep", inputs=[Input(text="a")])
    count = round(workers * load_catalog(CATALOG)["sleeper"].batch_size * RUN_SECONDS / BATCH_SECONDS)
    jobs = [new_job(new_id(), request, "sleeper", Texts(), [], "") for _ in range(count)]
    for start in range(0, count, 256):
        queue.wake(queue.state.run(submit(jobs[start : start + 256]))[1])
    eventually(
        lambda: not (now := queue.state.run(fleet.overview())).in_progress and not any(x.queued for x in now.queues),
        300,
    )
    records = [queue.state.run(get(job.id)) for job in jobs]
    assert {(record.status, record.attempts) for record in records} == {("succeeded", 1)}
    return count * 1e6 / (max(x.finished for x in records) - min(x.created for x in records))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), catalog=CATALOG).start_valkey() as site:
        queue = Queue(site.settings)
        one, many = (rate(site, queue, workers) for workers in (1, WORKERS))
    print(f"1 worker: {one:.1f} jobs/s; {WORKERS} workers: {many:.1f} jobs/s, {many / one:.2f} times as many")
    sys.exit(many < LEAST_GAIN * one)


if __name__ == "__main__":
    main()
