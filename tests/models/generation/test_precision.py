"""BLIP-2 with flan-t5-small in fewer bits and with less memory."""

import bitsandbytes
import numpy as np
import pytest
import torch
import transformers

from framequeue.backends.cpu import layers
from framequeue.backends.devices import open_backend
from framequeue.catalog import load_catalog
from framequeue.models.loading import load_decoder
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from tests.models.generation.checkpoints import BLIP2, TEXT, blip2_opt, blip2_t5, scrambled
from tests.models.generation.driving import answer, finish, load, picture, prepare

pytestmark = pytest.mark.computing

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
    assert sum(isinstance(layer, kind) for layer in model._scheduler._decoder.model.modules()) > 10
    assert 0 < np.abs(logprobs(model) - exact[make]).mean() < error
    jobs = [prepare(model, picture(model), prompt=prompt, max_new_tokens=6) for prompt in (QUESTION, "Is snow cold?")]
    assert all(result["text"] for result in finish(model, jobs, every=1))


@pytest.mark.parametrize("width", [128, 96, 80, 33])
def test_4bit_takes_layers_of_any_size(tmp_path, width):
    """`width` is one layer's outputs and the next one's inputs. A CPU with bf16 has a kernel for only some sizes."""
    config = transformers.LlamaConfig(**TEXT | {"intermediate_size": width, "vocab_size": 50})
    (plain := scrambled(transformers.LlamaForCausalLM(config))).save_pretrained(tmp_path)
    entry = load_catalog(None)["smolvlm2-256m"].model_copy(update={"precision": "4bit", "device": "cpu"})
    model = load_decoder(type(plain), tmp_path, entry, open_backend(entry, Settings(), lambda step: None), keep=[])
    ours, theirs = (x.model.layers[0].mlp for x in (model, plain))
    assert isinstance(ours.up_proj, bitsandbytes.nn.Linear4bit) and isinstance(ours.down_proj, type(ours.up_proj))
    tokens = torch.randn(2, 7, 64)
    with torch.inference_mode():
        assert (ours(tokens) - theirs(tokens)).norm() / theirs(tokens).norm() < 0.25


@pytest.mark.parametrize(("make", "gigabytes"), [(blip2_t5, 0.2), (blip2_opt, 0.0003)], ids=["t5", "opt"])
def test_offload_changes_no_answer(checkpoint, exact, make, gigabytes):
    model = load(BLIP2, checkpoint(make), options={"device_gb": gigabytes})
    assert "disk" in model._scheduler._decoder.model.hf_device_map.values()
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
        errors = (layers.on_trial(module, name)(module)(tokens) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.min() > 0 and errors.max() < 0.02
        assert torch.equal(module(tokens), expected)
