"""Picture embeddings over HTTP beside Infinity: one picture a request, 16 clients.

Run with `python -m benchmarks.embeddings FOLDER`, where FOLDER has photos both under and over 5 MP.
Infinity is installed into an environment of its own, once.
"""

import argparse
import base64
import math
import mimetypes
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from PIL import Image

from benchmarks import ceilings
from benchmarks.load import Post, send_all
from framequeue.backends.cpu import machine
from framequeue.catalog import Entry, load_catalog
from tests.support.servers import CACHE, Api, Site, eventually, free_port

CLIENTS, LARGE_PIXELS = 16, 5e6
INFINITY = ["infinity-emb[torch,server,vision,logging]==0.0.78", "torch==2.14.1", "torchvision==0.29.1"]
INFINITY += ["sentencepiece", "protobuf", "aiohttp"]  # It needs these for SigLIP and for pictures, but does not say so.


def photo_sets(folder: Path) -> dict[str, list[Path]]:
    sets = {"web-size": [], "over 5 MP": []}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            with Image.open(path) as image:
                if image.mode != "RGB":  # One grey picture stops Infinity for good.
                    continue
                sets["over 5 MP" if math.prod(image.size) > LARGE_PIXELS else "web-size"].append(path)
    return {name: paths for name, paths in sets.items() if paths}


def rate(port: int, posts: list[Post], expect: bytes, requests: int) -> float:
    """Whole rounds of the set, after one request from each client to warm up."""
    send_all(port, (posts * CLIENTS)[:CLIENTS], CLIENTS, expect)
    return send_all(port, posts * math.ceil(requests / len(posts)), CLIENTS, expect)[0]


def framequeue(site: Site, entry: Entry, sets: dict[str, list[Path]], requests: int) -> dict[str, float]:
    api = site.listen("serve", "--model", entry.name)
    eventually(lambda: api.get("/readyz").is_success, 900, alive=api.process)

    def post(path: Path) -> Post:
        fields, files = {"task": "embed", "model": entry.name}, {"file": (path.name, path.read_bytes())}
        return Post.of("/v1/jobs", data=fields, files=files, headers={"Prefer": "wait=600"})

    return {name: rate(api.base_url.port, [*map(post, x)], b'"embeddings"', requests) for name, x in sets.items()}


def infinity(site: Site, entry: Entry, sets: dict[str, list[Path]], requests: int) -> dict[str, float]:
    home = CACHE / "peers" / "infinity"
    if not (program := home / "bin" / "infinity_emb").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", *INFINITY], check=True)
    port = free_port()
    options = f"v2 --model-id {entry.source} --engine torch --no-bettertransformer --host 127.0.0.1 --port {port}"
    variables = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "INFINITY_HOME": str(site.folder)}
    server = site.spawn([str(program), *options.split(), "--log-level", "error"], env=site.environment | variables)
    eventually(lambda: Api(f"http://127.0.0.1:{port}").get("/health").is_success, 900, alive=server)

    def post(path: Path) -> Post:
        url = f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        return Post.of("/embeddings", json={"model": entry.source, "input": [url], "modality": "image"})

    return {name: rate(port, [*map(post, x)], b'"embedding"', requests) for name, x in sets.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="siglip-base")
    parser.add_argument("--requests", type=int, default=160)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry, sets = load_catalog(None)[options.model], photo_sets(options.photos)

    rates = {}
    for server in (framequeue, infinity):
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            rates[server] = server(site, entry, sets, options.requests)
    print(f"{entry.name} on {machine.cores()} cores of {machine.processor()}, in pictures a second")
    for name, paths in sets.items():
        ours, theirs = rates[framequeue][name], rates[infinity][name]
        print(f"{len(paths)} photos, {name}: framequeue {ours:.2f}, Infinity {theirs:.2f}, ratio {ours / theirs:.2f}")
    print("framequeue's model on ready tensors, {}: {:.2f}".format(*ceilings.our_model(entry)))
    for name, value in ceilings.plain_transformers(entry).items():
        print(f"plain transformers on ready tensors, {name}: {value:.2f}")
    for name, value in ceilings.matrix_ceilings(entry).items():
        print(f"the matrix products alone, {name}: {value:.2f}")


if __name__ == "__main__":
    main()
