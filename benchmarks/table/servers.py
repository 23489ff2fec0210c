"""Infinity and LitServe on the work of `embed` and `classify`."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.load import post, send_all
from benchmarks.table.interfaces import Given, Work, address
from framequeue.catalog import Entry
from framequeue.models.weights import WANTED_FILES, checkpoint_folder
from tests.support.servers import Api, Site, eventually, free_port


class Server:
    """A peer. It is stopped between its turns, since it polls while idle."""

    def __init__(self, port: int, pid: int, make: Callable[[Work, list[Given]], bytes | None]) -> None:
        self._port, self._make = port, make
        self._family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        self.vectors: list[list[float]] = []  # Of its last turn.
        self._each(psutil.Process.suspend)

    def _each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def __call__(self, _: Api | None, work: Work) -> float | None:
        """Its seconds, or None if it cannot do that work."""
        if not all(posts := [self._make(work, inputs) for inputs in work.requests]):
            return None
        self._each(psutil.Process.resume)
        sent = send_all(self._port, posts, work.clients, b'"embedding"')
        self._each(psutil.Process.suspend)
        replies = [json.loads(reply) for reply in sent.replies]
        self.vectors = [row["embedding"] for reply in replies for row in reply.get("data", [reply])]
        return len(posts) / sent.rate

    def close(self) -> None:
        self._each(psutil.Process.kill)  # LitServe's workers would outlive it.


@contextmanager
def _running(command: list[str], port: int, make: Callable, **variables: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        variables |= peers.NO_TELEMETRY | {"PYTHONWARNINGS": "ignore", "INFINITY_HOME": folder}
        process = site.spawn(command, env=site.environment | variables, stdout=subprocess.DEVNULL, cwd=folder)
        eventually(lambda: Api(f"http://127.0.0.1:{port}").get("/health").is_success, 900, alive=process)
        with closing(Server(port, process.pid, make)) as server:
            yield server


def _for_infinity(entry: Entry, folder: Path) -> Path:
    """Infinity cuts texts at the config's `max_length`, which is 20 where the checkpoint gives none."""
    for file in checkpoint_folder(entry, lambda step: None, [*WANTED_FILES, "*.model"]).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "config.json").read_bytes())
    path.unlink()
    path.write_text(json.dumps(config | {"max_length": 64}))
    return folder


@contextmanager
def infinity(entry: Entry) -> Iterator[Server]:
    """In its default type. Its int8 gives other vectors: cosines of 0.95 for pictures."""

    def make(work: Work, inputs: list[Given]) -> bytes | None:
        if work.task != "embed" or work.kind == "video":
            return None
        given = [x if isinstance(x, str) else address(x) for x in inputs]
        return post("/embeddings", json={"model": entry.name, "input": given, "modality": work.kind})

    port = free_port()
    options = f"v2 --engine torch --no-bettertransformer --log-level error --host 127.0.0.1 --port {port}"
    command = [peers.program("infinity", "python"), "-c", "from infinity_emb.cli import cli; cli()", *options.split()]
    with tempfile.TemporaryDirectory() as folder:
        model = ["--model-id", str(_for_infinity(entry, Path(folder))), "--served-model-name", entry.name]
        with _running([*command, *model], port, make) as server:
            yield server


def litserve(entry: Entry, dtype: str, workers: int, threads: int, batch: int) -> AbstractContextManager[Server]:
    def make(work: Work, inputs: list[Given]) -> bytes | None:
        given, *more = inputs
        fields = {"kind": work.kind} | {name: json.dumps(value) for name, value in work.params.items()}
        part = (None, given) if isinstance(given, str) else (given.name, given.read_bytes())
        return None if more else post("/predict", data=fields, files={"input": part})

    order = {"source": entry.source, "revision": entry.revision, "port": (port := free_port()), "dtype": dtype}
    order |= {"workers": workers, "threads": threads, "batch": batch}
    return _running(peers.command("litserve_siglip.py", order), port, make, **peers.with_ffmpeg())
