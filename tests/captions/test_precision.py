"""BLIP-2 with flan-t5-small in fewer bits and with less memory."""

import bitsandbytes
import numpy as np
import pytest
import torch

from framequeue.backends.cpu import layers
from framequeue.jobs.errors import SetupError
from tests.captions.checkpoints import BLIP2, blip2_opt, blip2_t5
from tests.captions.driving import answer, finish, load, picture, prepare

QUESTION = "Translate to German: The house is wonderful."
CHOICES = ["Das Haus ist schön.", "The house is wonderful.", "elephant bicycle seven"]


def logprobs(model):
    result = answer(model, picture(model), task="score", prompt=QUESTION, continuations=CHOICES)
    return np.concatenate([score["logprobs"] for score in result["scores"]])


@pytest.fixture(scope="module")
def exact(checkpoint):
    return {make: logprobs(load(BLIP2, checkpoint(make))) for make in (blip2_t5, blip2_opt)}


@pytest.mark.parametrize("make", [blip2_t5, blip2_opt], ids=["t5", "opt"])
@pytest.mark.parametrize(
    ("precision", "kind", "error"),
    [("8bit", bitsandbytes.nn.Linear8bitLt, 0.3), ("4bit", bitsandbytes.nn.Linear4bit, 1.5)],
)
def test_bitsandbytes_keeps_the_answers_close(checkpoint, exact, make, precision, kind, error):
    model = load(BLIP2, checkpoint(make), precision=precision)
    assert model.backend.precisions["decoder"] == f"bitsandbytes-{precision}"
    assert sum(isinstance(layer, kind) for layer in model._engine._decoder.model.modules()) > 10
    assert 0 < np.abs(logprobs(model) - exact[make]).mean() < error
    jobs = [prepare(model, picture(model), prompt=prompt, max_new_tokens=6) for prompt in (QUESTION, "Is snow cold?")]
    assert all(result["text"] for result in finish(model, jobs, every=1))


@pytest.mark.parametrize(("make", "gigabytes"), [(blip2_t5, 0.2), (blip2_opt, 0.0003)], ids=["t5", "opt"])
def test_offload_changes_no_answer(checkpoint, exact, make, gigabytes):
    model = load(BLIP2, checkpoint(make), options={"device_gb": gigabytes})
    assert "disk" in model._engine._decoder.model.hf_device_map.values()
    assert logprobs(model) == pytest.approx(exact[make], abs=1e-3)


def test_8bit_with_offload_needs_a_gpu(checkpoint):
    with pytest.raises(SetupError, match="only from a GPU"):
        load(BLIP2, checkpoint(blip2_opt), precision="8bit", options={"device_gb": 0.1})


@pytest.mark.parametrize("name", layers.STAND_INS)
def test_a_stand_in_layer_bears_outliers_and_is_put_back(name):
    torch.manual_seed(0)
    module, tokens = torch.nn.Sequential(torch.nn.Linear(192, 130)), torch.randn(2, 5, 192)
    tokens[..., 7] *= 60
    tokens[0, 0] *= 1e3
    with torch.inference_mode():
        expected = module(tokens)
        with layers.trying(module, name):
            errors = (module(tokens) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.min() > 0 and errors.max() < 0.02
        assert torch.equal(module(tokens), expected)
