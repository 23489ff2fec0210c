"""The same work through each interface. Each gives its seconds, or None if it cannot ask for that work."""

import base64
import json
import mimetypes
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgpack

from benchmarks.batches import linked, timed
from benchmarks.load import post, send_all
from framequeue import Client, Input
from framequeue.schema.job import made_at
from tests.support.batches import Batches
from tests.support.servers import Api, Site, eventually

WAIT = {"Prefer": "wait=600"}
Given = Path | str


@dataclass(frozen=True)
class Work:
    name: str
    task: str
    model: str
    inputs: list[Given]
    params: dict = field(default_factory=dict)
    clients: int = 16
    a_request: int = 1  # Inputs.

    @property
    def kind(self) -> str:
        """`text`, `image` or `video`."""
        return "text" if isinstance(self.inputs[0], str) else mimetypes.guess_type(self.inputs[0])[0].split("/")[0]

    @property
    def requests(self) -> list[list[Given]]:
        return [self.inputs[at : at + self.a_request] for at in range(0, len(self.inputs), self.a_request)]

    def first(self, count: int) -> "Work":
        return replace(self, inputs=self.inputs[:count])


@contextmanager
def serving(model: str, **settings) -> Iterator[Api]:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), allow="/", **settings) as site:
        api = site.listen("serve", "--model", model)
        eventually(lambda: api.get("/readyz").is_success, 1800, alive=api.process)
        api.site = site
        yield api


def address(path: Path) -> str:
    """A picture goes in the request. A video is too large for that, and is named."""
    media_type = mimetypes.guess_type(path)[0]
    if media_type.startswith("video/"):
        return path.as_uri()
    return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _send(api: Api, work: Work, make: Callable[[list[Given]], bytes], expect: bytes) -> float:
    posts = [*map(make, work.requests)]
    return len(posts) / send_all(api.base_url.port, posts, work.clients, expect).rate


def as_json(api: Api, work: Work) -> float:
    def make(inputs: list[Given]) -> bytes:
        given = [{"text": x} if isinstance(x, str) else {"url": address(x)} for x in inputs]
        job = {"task": work.task, "model": work.model, "params": work.params, "inputs": given}
        return post("/v1/jobs", json=job, headers=WAIT)

    return _send(api, work, make, b'"status":"succeeded"')


def as_form(api: Api, work: Work) -> float:
    def make(inputs: list[Given]) -> bytes:
        parts = [("text", (None, x)) if isinstance(x, str) else ("file", (x.name, x.read_bytes())) for x in inputs]
        fields = {"task": work.task, "model": work.model, "params": json.dumps(work.params)}
        return post("/v1/jobs", data=fields, files=parts, headers=WAIT)

    return _send(api, work, make, b'"status":"succeeded"')


def as_compat(api: Api, work: Work) -> float | None:
    """None of these protocols takes a video file."""
    path, params = f"/compat/{work.model}/", work.params

    def make(inputs: list[Given]) -> bytes:
        if work.task == "embed":
            message = {"text": inputs} if work.kind == "text" else {"images": [x.read_bytes() for x in inputs]}
            return post(path, content=msgpack.packb(message))
        picture = address(inputs[0])
        if work.task == "generate":
            message = params | {"text": params["prompt"], "images": [picture], "force_boi": params["force_image"]}
            return post(f"{path}generate", json=message)
        if work.task == "score":
            message = {"mode": "get_continuation_likelihood", "continuation": params["continuations"][0]}
        else:
            message = {"mode": "generate_text", "input_text": params["prompt"]}
        return post(path, json={"inputs": message | params | {"image": picture}})

    return None if work.kind == "video" or work.task == "classify" else _send(api, work, make, b"")


def as_openai(api: Api, work: Work) -> float | None:
    def embedding(inputs: list[Given]) -> bytes:
        given = [x if isinstance(x, str) else address(x) for x in inputs]
        return post("/openai/v1/embeddings", json={"model": work.model, "input": given, "modality": work.kind})

    def chat(inputs: list[Given]) -> bytes:
        params, part = dict(work.params), f"{work.kind}_url"
        content = [{"type": part, part: address(inputs[0])}, {"type": "text", "text": params.pop("prompt")}]
        params["max_tokens"] = params.pop("max_new_tokens")
        asked = {"model": work.model, "messages": [{"role": "user", "content": content}]}
        return post("/openai/v1/chat/completions", json=asked | params)

    make = {"embed": embedding, "caption": chat}.get(work.task)
    return make and _send(api, work, make, b'"object"')


def by_client(api: Api, work: Work) -> float:
    sources = [Input(text=x) if isinstance(x, str) else x for x in work.inputs]
    options = {"model": work.model, "params": work.params}
    with Client(str(api.base_url)) as client:
        began = time.perf_counter()
        if work.a_request > 1:
            for files in work.requests:
                client.run(work.task, *files, **options)
        else:
            assert all(x.result for x in client.map(work.task, sources, concurrency=work.clients, **options))
        return time.perf_counter() - began


def by_command(api: Api, work: Work) -> float | None:
    """From its first job's id, which is made as that request begins, to its exit."""

    def submit(inputs: list[Given]) -> list[dict]:
        given = [word for x in inputs for word in (("--text", x) if isinstance(x, str) else (x,))]
        params = [f"--param={name}={json.dumps(value)}" for name, value in work.params.items()]
        options = (f"--model={work.model}", f"--url={api.base_url}", f"--out={api.site.folder}", "--json")
        done = api.site.command("submit", work.task, *given, *params, *options)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    if work.a_request > 1:
        return None
    commands = work.requests if work.task == "generate" else [work.inputs]  # `generate` makes one job of its files.
    with ThreadPoolExecutor(len(commands)) as pool:
        jobs = [job for printed in pool.map(submit, commands) for job in printed]
    return time.time() - min(made_at(job["id"]) for job in jobs)


def by_batch(api: Api, work: Work) -> float | None:
    """From the request to its last input's end. Writing the last part and the report is a row of its own."""
    if work.kind == "text" or work.a_request > 1 or work.task == "generate":
        return None
    return run_batch(api, work)[1]["effort"]["measured_until"]


def run_batch(api: Api, work: Work) -> tuple[float, dict]:
    source = linked(Path(tempfile.mkdtemp(dir=api.site.folder)) / "in", work.inputs, len(work.inputs))
    return timed(Batches(api), source, task=work.task, model=work.model, params=work.params)


WAYS = {
    "JSON": as_json,
    "form": as_form,
    "compat": as_compat,
    "OpenAI": as_openai,
    "client": by_client,
    "CLI": by_command,
    "batch": by_batch,
}


def through_each(api: Api, work: Work, rounds: int, more: dict | None = None) -> dict[str, float]:
    """Inputs a second, in each way's best round. Rounds take turns, since a shared machine's speed drifts."""
    as_form(api, work.first({"text": 16, "image": 6, "video": 1}[work.kind]))  # Starts the decoders, too.
    rates: dict[str, float] = {}
    for _ in range(rounds):
        for name, way in (WAYS | (more or {})).items():
            if seconds := way(api, work):
                rates[name] = max(rates.get(name, 0), len(work.inputs) / seconds)
    print(f"{work.name}: ", *(f"{name} {rate:.3g};" for name, rate in rates.items()), file=sys.stderr)
    return rates
