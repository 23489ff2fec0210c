"""A whole worker on a GPU, with the API, Valkey and a folder store on the same host."""

import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

from benchmarks.load import post, send_all
from framequeue.catalog import Entry
from framequeue.state.jobs import JobRecord
from tests.support.servers import Site, eventually
from tests.support.state import Records


def backlog_rate(entry: Entry, jpegs: list[bytes], count: int) -> float:
    """Jobs a second over the last three quarters of a backlog, by which time every decoder has started."""
    table = entry.model_dump(by_alias=True, include={"class_path", "source", "revision", "device", "precision"})
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]
    lines += [f"options.{key} = {json.dumps(value)}" for key, value in entry.options.items()]
    with tempfile.TemporaryDirectory() as folder:
        catalog = Path(folder) / "catalog.toml"
        catalog.write_text("\n".join(["[models.timed]", f"batch_size = {entry.batch_size}", *lines]))
        with Site(Path(folder), catalog=catalog).start_valkey() as site:
            api = site.listen("api")
            posts = [post("/v1/jobs", data={"task": "embed", "model": "timed"}, files={"file": x}) for x in jpegs]
            send_all(api.base_url.port, list(islice(cycle(posts), count)), 16, b'"queued"')
            last = api.submit(jpegs[0], task="embed", model="timed")
            site.worker(api, "timed", seconds=300)
            api.finished(last, wait=300)
            records = Records(site.settings)

            def finished() -> list[JobRecord]:
                jobs = records.newest(count + 1)
                return jobs if all(job.finished for job in jobs) else []

            jobs = eventually(finished)
    if failures := sum(job.status != "succeeded" for job in jobs):
        raise RuntimeError(f"{failures} of {len(jobs)} jobs failed")
    times = sorted(job.finished / 1e6 for job in jobs)
    began = times[len(times) // 4]
    return sum(time > began for time in times) / (times[-1] - began)
