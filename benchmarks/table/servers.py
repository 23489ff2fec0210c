"""Infinity and LitServe on the work of `embed` and `classify`."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import peers
from benchmarks.load import post, send_all
from benchmarks.table.interfaces import Given, Work, address
from framequeue.catalog import Entry
from framequeue.models.weights import WANTED_FILES, checkpoint_folder
from tests.support.servers import Api, Site, eventually, free_port


class Served(NamedTuple):
    rate: float
    vectors: list[list[float]]


Server = Callable[[Work, int], Served | None]


@contextmanager
def _running(command: list[str], port: int, **variables: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        variables |= peers.NO_TELEMETRY | {"PYTHONWARNINGS": "ignore", "INFINITY_HOME": folder}
        with (site.folder / "log").open("w") as log:
            server = site.spawn(command, env=site.environment | variables, stdout=log, cwd=folder)
        try:
            eventually(lambda: Api(f"http://127.0.0.1:{port}").get("/health").is_success, 900, alive=server)
            yield
        finally:
            with suppress(psutil.NoSuchProcess):  # LitServe's workers outlive it.
                for process in [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]:
                    process.kill()


def _time(port: int, posts: list[bytes], work: Work, rounds: int) -> tuple[float, list[dict]]:
    send_all(port, posts[: 1 if work.kind == "video" or work.a_request > 1 else 4], work.clients, b'"embedding"')
    best = max(send_all(port, posts, work.clients, b'"embedding"') for _ in range(rounds))
    return best.rate * len(work.inputs) / len(posts), [json.loads(reply) for reply in best.replies]


def _for_infinity(entry: Entry, folder: Path) -> Path:
    """Infinity cuts texts at the config's `max_length`, which is 20 where the checkpoint gives none."""
    for file in checkpoint_folder(entry, lambda step: None, [*WANTED_FILES, "*.model"]).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "config.json").read_bytes())
    path.unlink()
    path.write_text(json.dumps(config | {"max_length": 64}))
    return folder


@contextmanager
def infinity(entry: Entry, dtype: str) -> Iterator[Server]:
    port = free_port()

    def serve(work: Work, rounds: int) -> Served | None:
        def make(inputs: list[Given]) -> bytes:
            given = [x if isinstance(x, str) else address(x) for x in inputs]
            return post("/embeddings", json={"model": entry.name, "input": given, "modality": work.kind})

        if work.task != "embed" or work.kind == "video":
            return None
        rate, replies = _time(port, [*map(make, work.requests)], work, rounds)
        return Served(rate, [row["embedding"] for reply in replies for row in reply["data"]])

    options = f"v2 --engine torch --no-bettertransformer --device cpu --dtype {dtype} --host 127.0.0.1 --port {port}"
    command = [peers.program("infinity", "python"), "-c", "from infinity_emb.cli import cli; cli()", *options.split()]
    with tempfile.TemporaryDirectory() as folder:
        model = ["--model-id", str(_for_infinity(entry, Path(folder))), "--served-model-name", entry.name]
        with _running([*command, *model, "--log-level", "error"], port):
            yield serve


@contextmanager
def litserve(entry: Entry, dtype: str, workers: int, threads: int, batch: int) -> Iterator[Server]:
    port = free_port()

    def serve(work: Work, rounds: int) -> Served | None:
        def make(given: Given) -> bytes:
            fields = {"kind": work.kind} | {name: json.dumps(value) for name, value in work.params.items()}
            part = (None, given) if isinstance(given, str) else (given.name, given.read_bytes())
            return post("/predict", data=fields, files={"input": part})

        if work.a_request > 1:
            return None
        rate, replies = _time(port, [*map(make, work.inputs)], work, rounds)
        return Served(rate, [reply["embedding"] for reply in replies])

    order = {"source": entry.source, "revision": entry.revision, "port": port, "dtype": dtype}
    order |= {"workers": workers, "threads": threads, "batch": batch}
    with _running(peers.command("litserve_siglip.py", order), port, **peers.with_ffmpeg()):
        yield serve
