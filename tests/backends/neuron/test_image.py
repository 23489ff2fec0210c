"""The commands as the Neuron image runs them, on transformers 4.57, against the CPU on transformers 5."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from framequeue.backends.agreement import agreement
from framequeue.catalog import load_catalog
from framequeue.models import Frames, Request, sample_pictures
from framequeue.models.matching import EmbedParams
from framequeue.processes import python_command
from tests.backends.neuron.host import image_variables
from tests.models.generation import reference
from tests.models.generation.driving import load
from tests.models.siglip.random_checkpoint import write_random_checkpoint
from tests.support.servers import Site, eventually

pytestmark = pytest.mark.computing

ROOT = Path(__file__).parents[3]
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
NOT_MODEL_CODE = ["boto3", "botocore", "celery", "kombu", "redis", "prometheus_client", "httpx", "typer"]
CATALOG = """
[models.tiny]
class = "framequeue.models.siglip:Siglip"
source = "siglip"
device = "neuron:2-3"
batch_size = 1

[models.video]
class = "framequeue.models.blip2:QFormerVideo"
source = "{video}"
device = "neuron:0-1"
precision = "exact"
batch_size = 1
"""


def saved(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def host(tmp_path_factory, video_folder):
    """A site on which `compile` has run, with no chip."""
    folder = tmp_path_factory.mktemp("neuron")
    write_random_checkpoint(folder / "siglip", "cpu", TINY)
    (folder / "catalog.toml").write_text(CATALOG.format(video=video_folder))
    with Site(folder, catalog=folder / "catalog.toml", cache=folder / "cache").start_valkey() as site:
        site.image = site.environment | image_variables(folder / "image")
        command = python_command("framequeue", "compile", "--model", "tiny", "--model", "video")
        ended = subprocess.run(command, env=site.image, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        site.compiled = {Path(line): Path(line).stat().st_ino for line in ended.stdout.splitlines()}
        yield site


@pytest.mark.slow
def test_workers_serve_what_was_compiled_ahead(host, video_folder):
    names = [folder.name.rpartition("-")[0] for folder in host.compiled]
    assert names == ["picture-tower", "text-tower", "picture-tower", "decoder"]
    variables = host.image | {"NEURON_RT_VISIBLE_CORES": "0-3"}
    workers = [
        host.spawn(python_command("framequeue", "worker", "--model", x), env=variables) for x in ("tiny", "video")
    ]
    api = host.listen("api")

    picture, frame = sample_pictures((384, 384), 1), sample_pictures((32, 32), 1)
    model = load("framequeue.models.siglip:Siglip", host.folder / "siglip")
    request = Request("embed", EmbedParams(), [Frames("image", picture, None), "a red kite"])
    vectors = np.array(model.run([model.prepare(request)])[0]["embeddings"])
    said = reference.QFormerVideo(video_folder).generate(Frames("image", frame, None), "What is it?", max_new_tokens=12)

    for name, worker in zip(("tiny", "video"), workers, strict=True):
        eventually(lambda name=name: any(x["state"] == "ready" for x in api.workers(name)), 200, alive=worker)
    job = api.run(saved(picture[0]), "a red kite", task="embed", model="tiny")
    assert agreement(np.array(job["result"]["embeddings"]), vectors).min() > 0.999
    params = {"prompt": "What is it?", "max_new_tokens": 12}
    assert api.run(saved(frame[0]), task="caption", model="video", params=params)["result"]["text"] == said.text
    folders = [x for x in (host.folder / "cache" / "neuron").iterdir() if x.is_dir()]
    assert {folder: folder.stat().st_ino for folder in folders} == host.compiled


def test_the_host_check_imports_only_the_model_code(tmp_path):
    modules = "benchmarks.accelerator, framequeue.workers.model_process, framequeue.sandbox.decoder_process"
    variables = os.environ | image_variables(tmp_path, NOT_MODEL_CODE)
    subprocess.run([sys.executable, "-c", f"import {modules}"], env=variables, cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_host_check_passes_with_only_the_model_code(host, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(saved(sample_pictures((640, 480), 1)[0], "JPEG"))
    variables = (
        host.environment | image_variables(tmp_path / "image", NOT_MODEL_CODE) | {"NEURON_RT_VISIBLE_CORES": "0-1"}
    )
    command = [sys.executable, "-m", "benchmarks.accelerator", "--device", "neuron", "--model", "tiny"]
    command += ["--photos", tmp_path, "--seconds", "0.01"]
    ended = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "transformers 4.57" in ended.stdout
    checks = [line.partition(":")[0] for line in ended.stdout.splitlines() if line.endswith(": ok")]
    assert checks == ["from JPEGs against fp32", "the model against fp32", "a small Mistral in int8 against fp32"]


def test_the_catalog_for_inferentia():
    entries = [x for x in load_catalog(ROOT / "tasks" / "neuron.toml").values() if x.device.startswith("neuron")]
    assert {x.import_class().__name__ for x in entries} == {"Siglip", "QFormerVideo"}
