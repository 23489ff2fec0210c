"""Which GPU a worker takes and which engine it chooses there, on any host."""

import os
from types import SimpleNamespace

import pytest
import torch
import transformers

from framequeue.backends.agreement import Trial
from framequeue.backends.cuda.backend import pass_sizes
from framequeue.backends.cuda.engines import FP32, HALVES, CudaEngine
from framequeue.backends.cuda.tuning import choose
from framequeue.backends.devices import VISIBLE, each_device, open_backend, pin_cores, pin_gpu
from framequeue.backends.neuron.cores import VISIBLE_CORES
from framequeue.catalog import load_catalog
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings


@pytest.fixture
def host(monkeypatch):
    """Stands in for the driver, which counts the GPUs that the variable leaves visible."""

    def install(gpus, visible=None, started=False):
        def count():
            listed = os.environ.get(VISIBLE)
            return gpus if listed is None else len([name for name in listed.split(",") if name])

        monkeypatch.setattr(os, "environ", {} if visible is None else {VISIBLE: visible})
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", count)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)

    return install


@pytest.mark.parametrize(
    ("gpus", "visible", "device", "environment"),
    [
        (4, None, "cuda:1", {VISIBLE: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        (4, "3,2", "cuda:1", {VISIBLE: "2"}),
        (4, "GPU-aa, GPU-bb", "cuda:1", {VISIBLE: "GPU-bb"}),
        (4, "3", "cuda", {VISIBLE: "3"}),
        (1, None, "cuda", {}),
        (1, None, "cuda:0", {}),
    ],
)
def test_a_worker_sees_its_gpu_alone(host, gpus, visible, device, environment):
    host(gpus, visible)
    pin_gpu(device)
    assert os.environ == environment


@pytest.mark.parametrize(
    ("gpus", "visible", "device", "message"),
    [
        (0, None, "cuda", "torch finds no NVIDIA GPU$"),
        (2, "", "cuda:0", "no NVIDIA GPU within CUDA_VISIBLE_DEVICES=''"),
        (2, None, "cuda", "could mean several GPUs; the choices are cuda:0, cuda:1$"),
        (2, None, "cuda:2", "'cuda:2' is missing; the choices are cuda:0, cuda:1$"),
        (4, "3", "cuda:3", "is missing; the choices within CUDA_VISIBLE_DEVICES='3' are cuda:0$"),
        (2, None, "cuda:-1", "use cpu, cuda, cuda:N"),
        (2, None, "gpu", "no backend for the device 'gpu'"),
    ],
)
def test_a_device_that_is_not_there_is_an_error(host, gpus, visible, device, message):
    entry, settings = load_catalog(None)["siglip-base"].model_copy(update={"device": device}), Settings()
    host(gpus, visible)
    with pytest.raises(SetupError, match=message):
        open_backend(entry, settings, print)


@pytest.mark.parametrize(
    ("device", "second", "visible", "named"),
    [("cuda:2", "cuda:0", "2,0", "cuda:1"), ("cuda:2", "cuda:2", "2", "cuda:0"), ("cpu", "cuda:3", "3", "cuda:0")],
)
def test_a_second_gpu_stays_visible(host, monkeypatch, device, second, visible, named):
    entry = load_catalog(None)["siglip-base"].model_copy(update={"device": device, "second_device": second})
    settings = Settings()
    host(4)
    monkeypatch.setattr("framequeue.backends.devices._backend", lambda *_: SimpleNamespace())
    assert (open_backend(entry, settings, print).second_device, os.environ[VISIBLE]) == (named, visible)


@pytest.fixture
def chips(monkeypatch, tmp_path):
    def install(count, visible):
        for number in range(count):
            (tmp_path / f"neuron{number}").touch()
        monkeypatch.setattr("framequeue.backends.devices.DEVICE_FILES", tmp_path)
        monkeypatch.setattr(os, "environ", {VISIBLE_CORES: visible} if visible else {})

    return install


@pytest.mark.parametrize(
    ("count", "visible", "device", "pinned"),
    [
        (6, None, "neuron:2-5", "2-5"),
        (6, None, "neuron:11", "11"),
        (6, None, "neuron", "0-1"),
        (6, "4-7", "neuron", "4-7"),
        (6, "4-7", "neuron:0-1", "4-5"),
        (6, "8, 10-11", "neuron:0-1", "8,10"),
    ],
)
def test_a_worker_sees_its_neuron_cores_alone(chips, count, visible, device, pinned):
    chips(count, visible)
    pin_cores(device)
    assert os.environ == {VISIBLE_CORES: pinned}


@pytest.mark.parametrize(
    ("count", "visible", "device", "message"),
    [
        (0, None, "neuron", "it has no /dev/neuron"),
        (1, None, "neuron:1-2", "'neuron:1-2' is missing; the cores are neuron:0-1$"),
        (1, None, "neuron:1-0", "is missing"),
        (6, "4-5", "neuron:4", "the cores within NEURON_RT_VISIBLE_CORES='4-5' are neuron:0-1$"),
        (1, "all", "neuron", "is not a list of cores"),
    ],
)
def test_neuron_cores_that_are_not_there_are_an_error(chips, count, visible, device, message):
    chips(count, visible)
    with pytest.raises(SetupError, match=message):
        pin_cores(device)


def test_devices_are_looked_for_without_pinning_the_caller(monkeypatch):
    monkeypatch.setenv(VISIBLE_CORES, "0-3")
    assert (each_device("neuron:2"), os.environ[VISIBLE_CORES]) == (["neuron:2"], "0-3")
    with pytest.raises(SetupError, match=r"^the device 'neuron:4' is missing"):
        each_device("neuron:4")


def test_it_is_too_late_to_pin_once_cuda_has_started(host):
    host(2, started=True)
    with pytest.raises(SetupError, match="CUDA started before 'cuda:1' could be pinned"):
        pin_gpu("cuda:1")


@pytest.mark.parametrize(
    ("half", "fp8", "chosen"),
    [
        ((600, 1), (800, 0.9993), "fp8"),
        ((600, 1), (610, 0.9993), "cuda-fp16"),
        ((600, 1), (800, 0.998), "cuda-fp16"),
        ((61, 1), (800, 0), "cuda-fp32"),
    ],
    ids=["faster", "hardly faster", "wrong", "nothing gains"],
)
def test_precision_is_given_up_only_for_speed(half, fp8, chosen):
    figures = {FP32: (60, 1), HALVES[0]: half, CudaEngine("fp8", torch.float16): fp8}
    trials = {x: Trial(engine=x.name, rows_per_second=rate, mean_cosine=mean) for x, (rate, mean) in figures.items()}
    assert choose(trials).name == chosen


@pytest.mark.parametrize(
    ("batch_size", "row_bytes", "largest"), [(128, 384 * 384 * 3, 16), (100, 512, 100), (8, 10**8, 1)]
)
def test_large_rows_go_in_smaller_passes(batch_size, row_bytes, largest):
    assert pass_sizes(batch_size, row_bytes).largest == largest


def test_converting_a_module_leaves_the_original_and_keeps_ties_and_integers():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    module[1].weight = module[0].weight
    half = HALVES[0].convert(module, "cpu")
    assert half[0].weight is half[1].weight and not half.training
    assert (half[2].running_mean.dtype, half[2].num_batches_tracked.dtype) == (torch.float16, torch.int64)
    assert (half[0].weight.dtype, module[0].weight.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    ("capability", "activation", "fp8", "names"),
    [
        ((9, 0), "gelu_pytorch_tanh", True, ["cuda-fp16-fused", "cuda-fp16-fp8"]),
        ((9, 0), "gelu_pytorch_tanh", False, ["cuda-fp16-fused"]),
        ((8, 0), "gelu_pytorch_tanh", True, ["cuda-fp16-fused"]),
        ((9, 0), "quick_gelu", True, []),
    ],
)
def test_only_engines_that_suit_the_card_and_the_module_are_tried(monkeypatch, capability, activation, fp8, names):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(hidden_act=activation, **shape))
    assert [engine.name for engine in HALVES[0].refinements(tower, fp8)] == names
