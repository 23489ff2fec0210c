"""What ten times the input costs, through a service whose processes each have a cap on memory and time.

python -m benchmarks.limits [SHARE]    SHARE, such as 0.1, shrinks every input
"""

import base64
import json
import re
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path

import msgpack

from tests.limits.capped import Capped
from tests.limits.making import long_video
from tests.media.making import saved, texture
from tests.support.inputs import picture

CAP = {"megabytes": 2048, "seconds": 120}


def padded(megabytes):
    return picture().ljust(int(megabytes * 1e6), b"\0")


def photo(megapixels, format):
    side = (megapixels * 1e6 / 12) ** 0.5
    return saved(texture((1600, 1200)).resize((int(4 * side), int(3 * side))), format, compress_level=1)


def job(*inputs, ends="succeeded", **fields):
    def run(api):
        ended = api.finished(api.submit(*inputs, **fields), 600)
        assert ends in (ended["status"], (ended["error"] or {}).get("code")), ended["error"]

    return run


def post(path, body):
    # As a file: httpx takes quadratic time to send one long string of bytes.
    return lambda api: api.post(path, content=BytesIO(body), headers={"Prefer": "wait=600"}).raise_for_status()


def as_json(data, **fields):
    inputs = [{"url": "data:;base64," + base64.b64encode(data).decode()}]
    return post("/v1/jobs", json.dumps({"task": "echo", "inputs": inputs} | fields).encode())


def ranked(labels):
    params = {"labels": list(map(str, range(labels))), "segment_seconds": 10, "frames": 1}
    return job(long_video(240, 1), task="classify", params=params)


def prompted(words):
    params = {"prompt": "bird " * words}
    return job(picture(), task="caption", model="smolvlm2-256m", params=params, ends="prompt_too_long")


# What grows, the larger of its two sizes, and the work for a size.
CASES = [
    ("MB in a form", 500, lambda n: job(padded(n))),
    ("MB in JSON", 40, lambda n: as_json(padded(n))),
    ("MB in msgpack", 250, lambda n: post("/compat/ranker/", msgpack.packb({"images": [padded(n)]}))),
    ("JSON values", 300_000, lambda n: as_json(picture(), metadata={"a": [[]] * n})),
    ("inputs", 250, lambda n: job(*[picture()] * n)),
    ("megapixels of JPEG", 200, lambda n: job(photo(n, "JPEG"))),
    ("megapixels of PNG", 200, lambda n: job(photo(n, "PNG"))),
    ("minutes of video", 240, lambda n: job(long_video(n, 30, (640, 360)))),
    ("frames", 1000, lambda n: job(long_video(20, 30, (640, 360)), params={"frames": n})),
    ("segments", 14_400, lambda n: job(long_video(240, 1), params={"frames": 1, "segment_seconds": 14_400 / n})),
    ("labels, by 1,440 segments", 1000, ranked),
    ("tokens of a refused prompt", 200_000, lambda n: prompted(max(n, 9000))),
]


def megabytes(process, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


def cost(site, api, work):
    """Seconds, and the most that one process's memory rose."""
    site.allow(**CAP)
    before = {process: megabytes(process, "VmRSS") for process in site.processes()}
    for process in before:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets its peak.
    began = time.perf_counter()
    work(api)
    return time.perf_counter() - began, max(megabytes(process, "VmHWM") - x for process, x in before.items())


def best(site, api, work):
    """The least time and the most memory, of three runs."""
    seconds, memory = zip(*(cost(site, api, work) for _ in range(3)), strict=True)
    return min(seconds), max(memory)


def main(share):
    with tempfile.TemporaryDirectory() as folder, Capped(Path(folder)) as site:
        api = site.serve("echo", "ranker", "smolvlm2-256m")
        for model in ("echo", "ranker"):
            api.run(picture(), model=model, task="echo" if model == "echo" else "embed")
        print("| Input | Sizes | Seconds | Times as long | Most MB in one process |\n|---|---|---|---|---|")
        for what, size, work in CASES:
            small = max(1, round(size * share / 10))
            (a, a_memory), (b, b_memory) = (best(site, api, work(n)) for n in (small, 10 * small))
            figures = f"{a:.2f}, {b:.2f} | {b / a:.1f} | {a_memory:.0f}, {b_memory:.0f}"
            print(f"| {what} | {small:,} and {10 * small:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
