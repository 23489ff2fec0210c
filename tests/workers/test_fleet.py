"""Workers as a fleet: their devices, weights, stalls and figures."""

import hashlib
import os
import signal

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from framequeue.catalog import load_catalog
from framequeue.models.fingerprint import weights_digest
from framequeue.schema.workers import WorkerInfo
from framequeue.tasks.scaling import workers_wanted
from framequeue.workers.status.rate_meter import RateMeter
from framequeue.workers.status.stall_detector import StallDetector
from tests.support.servers import CATALOG, eventually

# Stands in for a host with three GPUs, of which the last cannot load a model.
THREE_GPUS = """
import os, sys
from types import SimpleNamespace as Stub

def visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2")

def backend(entry, settings, report):
    assert visible() != "2", "this card is broken"
    return Stub(report=report, precisions={"sees": visible()})

cuda = Stub(device_count=lambda: len(visible().split(",")), is_initialized=lambda: False)
sys.modules["torch"] = Stub(cuda=cuda)
sys.modules["framequeue.backends.cuda.backend"] = Stub(CudaBackend=backend)
"""


def metric(api, name, **labels):
    samples = (x for family in text_string_to_metric_families(api.get("/metrics").text) for x in family.samples)
    return sum(x.value for x in samples if x.name == f"framequeue_{name}" and labels.items() <= x.labels.items())


def ready(api):
    return {worker["device"]: worker for worker in api.workers("echo") if worker["state"] == "ready"}


def test_cuda_starts_a_worker_on_each_gpu(site, monkeypatch):
    api = site.start_valkey().listen("api")
    job = api.submit("a", hardware="cuda")
    assert "--device cuda" in job["waiting"]
    assert [metric(api, "workers_wanted", model="echo", hardware=kind) for kind in ("cpu", "cuda")] == [0, 1]
    (site.folder / "sitecustomize.py").write_text(THREE_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(site.folder), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    group = site.start("worker", "--model", "echo", "--device", "cuda")
    eventually(lambda: any("this card is broken" in x["detail"] for x in api.workers("echo")), alive=group)
    workers = eventually(lambda: len(now := ready(api)) == 2 and now, alive=group)
    assert {device: x["facts"]["number_types"]["sees"] for device, x in workers.items()} == {
        "cuda:0": "0",
        "cuda:1": "1",
    }
    assert api.finished(job)["status"] == "succeeded"
    assert api.job(api.submit("a", hardware="neuron"), wait=1)["status"] == "queued"

    killed = workers["cuda:1"]["id"]
    next(x for x in psutil.Process(group.pid).children() if f"-{x.pid}-" in killed).kill()
    eventually(lambda: ready(api).get("cuda:1", {"id": killed})["id"] != killed, alive=group)
    group.ask_to_stop()
    assert group.stop(patience=30) == 1
    assert {x["id"] for x in ready(api).values()} <= {killed}  # That one had no time to say that it leaves.


def test_serve_fails_a_job_for_hardware_that_it_lacks(site):
    error = site.listen("serve").run("a", model="echo", hardware="neuron")["error"]
    assert error == {"code": "model_unavailable", "message": "this service runs echo on cpu, and not on neuron"}


def test_a_worker_with_other_weights_is_refused_and_a_stalled_one_is_not_ready(site, gate):
    site.values.update(stall_seconds=2, health_folder=site.folder / "health")
    api = site.start_valkey().listen("api", "--model", "echo")
    worker = site.worker(api)
    busy = gate.hold(api)
    eventually(lambda: metric(api, "running_jobs") == metric(api, "workers_wanted", hardware="cpu") == 1)

    (other := site.folder / "other.toml").write_text(CATALOG.read_text().replace("\n", '\nrevision = "two"\n', 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site, "values", site.values | {"catalog": other, "health_folder": ""})
        refused = site.command("worker", "--model", "echo")
    assert (refused.returncode, "other workers serve echo with the weights" in refused.stderr) == (1, True)

    # The job has outlasted `stall_seconds` by now, but its model has kept reporting.
    assert api.get("/readyz").status_code == 200
    eventually(lambda: site.command("health").returncode == 0)
    (model,) = (x for x in psutil.Process(worker.pid).children() if "model_process" in " ".join(x.cmdline()))
    model.send_signal(signal.SIGSTOP)
    eventually(lambda: metric(api, "workers", state="stalled"))
    assert (api.get("/healthz").status_code, api.get("/readyz").status_code) == (200, 503)
    eventually(lambda: "not making progress: echo on cpu" in site.command("health").stderr)
    model.send_signal(signal.SIGCONT)
    gate.open()
    assert api.finished(busy)["attempts"] == 1
    eventually(lambda: api.get("/readyz").is_success and metric(api, "worker_jobs_total") == 1)
    assert metric(api, "jobs_total", status="succeeded") == metric(api, "batch_size_bucket", le="1.0") == 1
    assert metric(api, "stage_seconds_total", stage="model") == api.job(busy)["timings"]["model"]
    assert metric(api, "workers_wanted") == 0


def test_weights_are_known_by_their_content(tmp_path, monkeypatch):
    def digest(source, content=None, **changes):
        if content:
            (tmp_path / source).mkdir(exist_ok=True)
            (tmp_path / source / "model.safetensors").write_bytes(content)
            source = str(tmp_path / source)
        entry = load_catalog(None)["siglip-base"].model_copy(update={"source": source, "revision": None} | changes)
        return weights_digest(entry, tmp_path / "cache")

    hub, commit = tmp_path / "hub" / "models--some--model", "c" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (hub / folder).mkdir(parents=True)
    (hub / "refs" / "main").write_text(commit)
    (blob := hub / "blobs" / hashlib.sha256(b"one").hexdigest()).write_bytes(b"one")
    (hub / "snapshots" / commit / "model.safetensors").symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.parent))

    assert digest("here", b"one") == digest("there", b"one") == digest("some/model")
    assert digest("here", b"other") != digest("there", b"one")
    assert digest("a plug-in's own", revision="1") != digest("a plug-in's own", revision="2")


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in ("rate_meter", "stall_detector"):
        monkeypatch.setattr(
            f"framequeue.workers.status.{module}.time", type("Clock", (), {"monotonic": lambda: now[0]})
        )
    return now


def test_a_workers_rate_falls_when_it_idles_and_its_capacity_does_not(clock):
    meter = RateMeter()
    for second in range(1, 21):
        clock[0] = second
        meter.sample(running=8, jobs=50 * second, model_seconds=0.75 * second)
    assert (meter.rate, meter.busy, round(meter.capacity)) == (50, 0.75, 50)
    for clock[0] in range(21, 41):
        meter.sample(running=0, jobs=1000, model_seconds=15)
    assert (meter.rate, meter.busy, round(meter.capacity)) == (0, 0, 50)


def test_only_a_count_that_should_rise_and_does_not_is_a_stall(clock):
    watch, found = StallDetector(patience=5), []
    for clock[0] in range(8):
        found.append(watch.stall({"rising": clock[0], "excused": None, "still": 3}))
    assert found == [None] * 6 + ["still for over 5 s"] * 2


@pytest.mark.parametrize(
    ("jobs", "capacities", "wanted"),
    [(0, [], 0), (1, [], 1), (17, [None], 3), (1, [500], 1), (9000, [40, 60, None], 3), (5, [0], 5)],
)
def test_workers_wanted(jobs, capacities, wanted):
    workers = [WorkerInfo(id="w", model="m", device="cpu", capacity=capacity) for capacity in capacities]
    assert workers_wanted(jobs, workers, batch_size=8) == wanted
