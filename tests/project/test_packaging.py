"""What each role imports, and the package as users install it."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from examples.demo import draw

ROOT = Path(__file__).parents[2]
RUNTIMES = ["torch", "transformers", "onnxruntime", "openvino"]
SERVICE = ["celery", "kombu", "redis", "fastapi", "boto3"]
LOAD_SIGLIP = """
from framequeue.backends.devices import open_backend
from framequeue.catalog import load_catalog
from framequeue.settings import Settings
entry = load_catalog(None)["siglip-base"].model_copy(update={"precision": "exact"})
entry.import_class()(entry).load(open_backend(entry, Settings(), lambda step: None))
"""


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        ("from tests.api.test_openapi import document; document()", [*RUNTIMES, "av", "PIL"]),
        (
            "import framequeue.cli.main, framequeue.cli.submit, framequeue.cli.render.batches, framequeue.cli.doctor",
            [*RUNTIMES, *SERVICE, "numpy", "PIL"],
        ),
        ("import framequeue.workers.worker", [*RUNTIMES, "av", "fastapi"]),
        ("import framequeue.dispatcher.dispatcher", [*RUNTIMES, "av", "PIL", "fastapi"]),
        (LOAD_SIGLIP, [*SERVICE, "av"]),
    ],
    ids=["api", "client", "worker", "dispatcher", "model"],
)
def test_each_role_runs_without_the_others_libraries(code, forbidden):
    """A module set to None cannot be imported, as if it were not installed."""
    assert python(f"import sys; sys.modules.update(dict.fromkeys({forbidden}))\n{code}\nprint('ran')") == "ran\n"


def test_no_library_reports_usage():
    code = """
import os, framequeue.backends.cpu.engines, huggingface_hub.constants as hub, openvino_telemetry
print(hub.HF_HUB_DISABLE_TELEMETRY, openvino_telemetry.Telemetry.opted_out_by_env(), os.getenv("ORT_DISABLE_TELEMETRY"))
"""
    switches = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY")
    assert python(code, **dict.fromkeys(switches, "0")) == "True True 1\n"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_outside_the_checkout(site, origin):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", site.folder, ROOT], check=True)
    package = f"git+{ROOT.as_uri()}" if origin == "git" else next(site.folder.glob("*.whl"))
    venv.create(home := site.folder / "venv", with_pip=True)
    subprocess.run([home / "bin" / "pip", "install", "--no-deps", package], check=True)
    # The dependencies are borrowed. The checkout is not, since a folder added this way has its .pth files ignored.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert list(home.glob("lib/*/site-packages/framequeue/api/dashboard/static/app.js"))
    draw("a red circle").save(site.folder / "shape.jpg")
    del site.values["catalog"]
    command = [home / "bin" / "framequeue", "submit", "classify", "shape.jpg", "--json"]
    command += ["--param", 'labels=["a dog","a circle"]']
    job = json.loads(subprocess.check_output(command, cwd=site.folder, env=site.environment))
    assert (job["model"], job["result"]["labels"][0][0]["label"]) == ("siglip2-base", "a circle")


@pytest.mark.timeout(900)
@pytest.mark.computing
def test_the_demo(site):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], env=site.environment, text=True)
    for line in ("circle.jpg: a red circle", "triangle.webp: a green triangle", "2-4 s: a blue square", "768 numbers"):
        assert line in printed
