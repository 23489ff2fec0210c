"""Generation on a real GPU, against the CPU. On a host with only the model code, run it with `--noconftest`."""

import numpy as np
import pytest
import torch

from tests.models.generation import checkpoints
from tests.models.generation.driving import answer, clip, finish, load, picture, prepare

pytestmark = [pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no NVIDIA GPU"), pytest.mark.computing]

CLASSES = {make: path for make, path in checkpoints.CLASSES.items() if make is not checkpoints.blip2_t5}
CLASSES[checkpoints.blip2_random_t5] = checkpoints.BLIP2


@pytest.fixture(scope="module", params=CLASSES, ids=lambda make: make.__name__)
def family(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("checkpoint"))
    return CLASSES[request.param], folder


def captions(model):
    jobs = [prepare(model, picture(model, x), prompt="a dog " * x, max_new_tokens=30 - 3 * x) for x in range(6)]
    return finish(model, [*jobs, prepare(model, clip(model, 2), max_new_tokens=9)], every=2)


def logprobs(model):
    result = answer(model, picture(model), task="score", continuations=[" a photo of a dog", " sunset on a beach"])
    return np.concatenate([score["logprobs"] for score in result["scores"]])


def test_exact_captions_from_graphs_equal_the_cpus(family):
    model = load(*family, device="cuda:0")
    assert captions(model) == captions(load(*family))
    if model._scheduler._decoder.shares_steps:
        assert model._scheduler._batch._step.graphs
    first, second = (answer(model, picture(model), temperature=1, top_p=0.9, seed=4, max_new_tokens=9) for _ in "12")
    assert first == second


def test_half_precision_keeps_the_scores(family):
    model = load(*family, device="cuda:0", precision="auto")
    assert model.backend.precisions["decoder"] == "cuda-fp16"
    assert np.abs(logprobs(model) - logprobs(load(*family))).mean() < 0.05
    assert all(result["usage"]["completion_tokens"] for result in captions(model))


@pytest.mark.parametrize("make", [checkpoints.blip2_opt, checkpoints.blip2_random_t5], ids=["opt", "t5"])
@pytest.mark.parametrize("offload", [False, True], ids=["whole", "offloaded"])
@pytest.mark.parametrize(("precision", "error"), [("8bit", 0.5), ("4bit", 1.5), ("exact", 1e-3)])
def test_fewer_bits_and_offload(tmp_path, make, precision, error, offload):
    pytest.importorskip("bitsandbytes")
    make(tmp_path, layers=8)
    model = load(checkpoints.BLIP2, tmp_path, device="cuda:0", precision=precision)
    if offload:
        options = {"device_gb": 0.8 * model._scheduler._decoder.model.get_memory_footprint() / 1e9}
        model = load(checkpoints.BLIP2, tmp_path, device="cuda:0", precision=precision, options=options)
        assert {0, "cpu"} == set(model._scheduler._decoder.model.hf_device_map.values())
    assert np.abs(logprobs(model) - logprobs(load(checkpoints.BLIP2, tmp_path))).mean() < error
    assert all(result["usage"]["completion_tokens"] for result in captions(model))
