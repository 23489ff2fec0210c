"""A user's own checkpoint folder: tiny, random, and in the published layout."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from framequeue.backends.devices import open_backend
from framequeue.catalog import load_catalog
from framequeue.models import sample_pictures
from framequeue.models.weights import checkpoint_folder
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

pytestmark = pytest.mark.computing


@pytest.fixture
def folder(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=tower, vision_config=tower))
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "tuned")
    published = checkpoint_folder(load_catalog(None)["siglip-base"], print)
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copy(published / name, tmp_path / "tuned")
    return tmp_path / "tuned"


def load(folder):
    (catalog := folder.with_name("c.toml")).write_text('[models.siglip-base]\nsource = "tuned"\nprecision = "exact"')
    entry = load_catalog(catalog)["siglip-base"]
    model = entry.import_class()(entry)
    model.load(open_backend(entry, Settings(), print))
    return model


def test_a_bfloat16_checkpoint_loads(folder):
    model = load(folder)
    assert model.facts == {"embedding_size": 16}
    assert model._bias == np.float32(load_file(folder / "model.safetensors")["logit_bias"].item())


@torch.inference_mode()
def test_the_shortened_towers_give_what_transformers_does(folder):
    model, plain = load(folder), transformers.SiglipModel.from_pretrained(folder, dtype=torch.float32)
    pixels, ids = sample_pictures(model.size, 3), np.random.default_rng(0).integers(0, 32_000, (3, 64))
    seen = plain.vision_model(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output
    np.testing.assert_allclose(model._see(pixels), seen, rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(model._read(ids), plain.text_model(torch.tensor(ids)).pooler_output, atol=1e-3)


def test_a_broken_tokenizer_stops_the_load(folder):
    load(folder)
    (folder / "tokenizer_config.json").write_text('{"pad_token": "no such", "tokenizer_class": "SiglipTokenizer"}')
    with pytest.raises(SetupError, match="padding token"):
        load(folder)


@pytest.mark.parametrize("name", ["logit_scale", "vision_model.head.probe", "text_model.head.bias"])
def test_a_missing_weight_stops_the_load(folder, name):
    weights = load_file(folder / "model.safetensors")
    del weights[name]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SetupError, match=name.removeprefix("vision_model.").removeprefix("text_model.")):
        load(folder)
