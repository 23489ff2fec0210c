"""Buckets, padding, artifacts and the check against fp32, with torch.export in the place of the compiler."""

import json
import shutil

import numpy as np
import pytest
import torch

from framequeue.backends.agreement import agreement
from framequeue.backends.devices import open_backend
from framequeue.backends.neuron.backend import NeuronBackend
from framequeue.backends.neuron.cores import listed_cores
from framequeue.catalog import load_catalog
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from tests.backends.neuron.host import install_sdk

pytestmark = pytest.mark.computing

ROWS = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)
ENTRY = load_catalog(None)["siglip-base"].model_copy(update={"device": "neuron:0-1", "batch_size": 2})


class Net(torch.nn.Module):
    def __init__(self, seed=0, offset=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.offset = torch.nn.Linear(16, 32), offset

    def forward(self, rows):
        return self.layer(rows + self.offset) - self.layer.weight.sum(1) * self.offset


class Negated(Net):
    def forward(self, rows):
        return -super().forward(rows)


def on_the_cpu(module, rows):
    return module(torch.tensor(rows)).detach().numpy()


def start(build=Net, **changes):
    """The backend, its function, and why it compiled."""
    steps = []
    backend = open_backend(ENTRY.model_copy(update=changes), Settings(), steps.append)
    forward = backend.compile("net", build, ROWS[:5])
    return backend, forward, [step.partition(", since ")[2] for step in steps if step.startswith("compiling")]


def test_any_number_of_rows_goes_through_graphs_of_fixed_shapes(chip):
    backend, forward, _ = start(batch_size=8)
    assert (backend.precisions, forward.buckets.sizes) == ({"net": "neuron-bf16"}, (1, 2, 8))
    for count in (1, 3, 8, 10, 40):
        results = forward(ROWS[-count:])
        assert results.dtype == np.float32
        assert 0.9999 < agreement(results, on_the_cpu(Net(), ROWS[-count:])).min() < 1 - 1e-8
    (file,) = backend.compiled.glob("*/batch-8.pt")
    with pytest.raises(RuntimeError, match="expected"):  # So the padding was needed.
        torch.jit.load(str(file))(torch.tensor(ROWS[:3]))


@pytest.mark.parametrize(("build", "precision"), [(Net, "exact"), (lambda: Net(offset=300), "auto")])
def test_fp32_is_used_when_asked_for_or_when_bf16_disagrees(chip, build, precision):
    backend, forward, _ = start(build, precision=precision)
    assert backend.precisions == {"net": "neuron-fp32"}
    assert agreement(forward(ROWS), on_the_cpu(build(), ROWS)).min() > 0.999999


def test_a_graph_that_is_wrong_at_one_size_stops_the_worker(chip):
    class WrongInPairs(Net):
        def forward(self, rows):
            return super().forward(rows.flip(0) if len(rows) == 2 else rows)

    with pytest.raises(SetupError, match="other answers on Neuron than on the CPU"):
        start(WrongInPairs, batch_size=8, precision="exact")


def test_graphs_serve_from_a_copy_of_the_cache(chip, tmp_path, monkeypatch):
    assert start()[2] == ["it has not been compiled for these weights, code, settings and SDK"]
    monkeypatch.setenv("FRAMEQUEUE_CACHE", str(shutil.copytree(tmp_path / "cache", tmp_path / "elsewhere")))
    monkeypatch.delattr(chip, "trace")
    assert start()[2] == []


def test_graphs_that_do_not_match_their_manifest_are_never_loaded(chip, tmp_path):
    (folder,) = (x.parent for x in start(batch_size=1)[0].compiled.glob("*/manifest.json"))
    graph, manifest = folder / "batch-1.pt", folder / "manifest.json"
    other = json.dumps(json.loads(manifest.read_text()) | {"recipe": {}})
    for damage, reason in [
        (lambda: graph.write_bytes(graph.read_bytes()[:-1] + b"?"), "its batch-1.pt is missing or damaged"),
        (graph.unlink, "its batch-1.pt is missing or damaged"),
        (lambda: manifest.write_text("{"), "its manifest.json is damaged"),
        (lambda: manifest.write_text(other), "its manifest.json describes something else"),
    ]:
        damage()
        assert start(batch_size=1)[2] == [reason]


def test_other_weights_code_or_sdk_get_graphs_of_their_own(chip, tmp_path):
    start(batch_size=1)
    for build in (Negated, lambda: Net(seed=1)):
        _, forward, reasons = start(build, batch_size=1)
        assert len(reasons) == 1 and agreement(forward(ROWS), on_the_cpu(build(), ROWS)).min() > 0.9999
    install_sdk(tmp_path / "sdk", neuronx_cc="2.24")
    assert start(lambda: Net(seed=1), batch_size=1)[2]


def test_an_edit_that_leaves_the_samples_answers_alone_is_compiled(chip):
    class Clipped(Net):
        def forward(self, rows):
            return super().forward(rows.clamp(-9, 9))

    start(batch_size=1)
    assert agreement(start(Clipped, batch_size=1)[1](ROWS * 50), on_the_cpu(Clipped(), ROWS * 50)).min() > 0.9999


def test_a_compiler_that_fails_leaves_nothing_to_load(chip, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.jit, "save", lambda *_: 1 / 0)
        start()
    assert start()[2] == ["it has not been compiled for these weights, code, settings and SDK"]


def test_only_a_failing_chip_ends_the_process(chip, monkeypatch):
    backend, forward, _ = start(batch_size=1)
    with pytest.raises(ValueError):
        forward(ROWS[:, :3])
    backend.check_health()
    monkeypatch.setattr(chip, "failing", True)
    with pytest.raises(SystemExit, match="neuron:0-1 is broken"):
        backend.check_health()


def test_cores_that_the_runtime_refuses_are_an_error(chip, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "8-9")
    with pytest.raises(SetupError, match=r"onto the device 'neuron'.*could not be initialized"):
        start(device="neuron", batch_size=1)


def test_a_host_without_the_sdk_is_an_error(monkeypatch):
    monkeypatch.setattr("framequeue.backends.neuron.backend.find_spec", lambda name: None)
    with pytest.raises(SetupError, match="needs torch-neuronx"):
        NeuronBackend(ENTRY, Settings(), print)


def test_a_model_that_places_its_own_modules_is_refused(chip):
    with pytest.raises(SetupError, match="siglip-base cannot run on Neuron"):
        Net().to(open_backend(ENTRY, Settings(), print).device)


@pytest.mark.parametrize(("listed", "count"), [("3", 1), ("2-5", 4), ("0,1,4-5", 4)])
def test_counting_cores(listed, count):
    assert len(listed_cores(listed)) == count
