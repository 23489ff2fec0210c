"""The picture tokenizer against the outputs of SEED's own code, on its reference weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framequeue.models.seed.options import Sizes
from framequeue.models.seed.quantizer import Embedder, Encoder, load_quantizer, read_weights
from framequeue.schema.errors import SetupError
from tests.models.seed.checkpoints import SIZES, quantizer_weights

pytestmark = pytest.mark.computing

ABOVE = Path(__file__).parents
REFERENCE = next(filter(Path.is_dir, (x / "shared" / "fixtures" / "seed-tokenizer" for x in ABOVE)), None)
TOLERANCE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture
def reference(tmp_path):
    if not REFERENCE:
        pytest.skip("the reference outputs are not in ../shared/fixtures/seed-tokenizer")
    sizes = json.loads((REFERENCE / "config.json").read_text())
    torch.save(load_file(REFERENCE / "weights.safetensors"), file := tmp_path / "seed_quantizer.pt")
    known = Sizes(**{name: sizes[name] for name in Sizes.model_fields})
    (_, encoder), embedder = load_quantizer(read_weights(file, tmp_path / "absent"), known)
    return encoder, embedder, load_file(REFERENCE / "expected.safetensors")


def compare(encoder, embedder, expected):
    seen = {}
    for name, part in (("vision_features", encoder.vision), ("qformer_output", encoder.qformer)):
        part.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.last_hidden_state}))
    codes = encoder(expected["pixel_values"])
    assert torch.equal(codes, expected["codes"]), "the codes differ"
    for name, found in (seen | {"image_embeds": embedder(codes)}).items():
        torch.testing.assert_close(found, expected[name], **TOLERANCE)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_codes_and_vectors_are_the_reference_ones(reference, attention):
    reference[0].qformer.set_attn_implementation(attention)
    compare(*reference)


def test_the_comparison_fails_without_the_causal_mask(reference, monkeypatch):
    monkeypatch.setattr(Encoder, "causal_mask", lambda _: torch.zeros(1, 1, 32, 32))
    with pytest.raises(AssertionError, match="the codes differ"):
        compare(*reference)


def test_the_default_sizes_are_the_published_ones():
    with torch.device("meta"):
        shapes = {name: list(x.shape) for kind in (Encoder, Embedder) for name, x in kind(Sizes()).state_dict().items()}
    published = {
        "vision.embeddings.position_embedding": [1, 257, 1408],
        "vision.encoder.layers.38.mlp.fc1.weight": [6144, 1408],
        "qformer.encoder.layer.10.crossattention.attention.key.weight": [768, 1408],
        "qformer.encoder.layer.11.intermediate_query.dense.weight": [3072, 768],
        "codebook": [8192, 32],
        "decode_task_layer.2.weight": [768, 32],
        "blocks_image.3.mlp.fc1.weight": [3072, 768],
        "image_down.2.weight": [128, 256],
        "distill_image_proj.weight": [1024, 1024],
    }
    assert published.items() <= shapes.items()


def test_pixels_get_clips_mean_and_deviation():
    (normalise, _), _ = load_quantizer(quantizer_weights(), Sizes(**SIZES))
    found = normalise(torch.tensor([[[[255, 0, 51]]]], dtype=torch.uint8)).flatten().tolist()
    assert found == pytest.approx([1.93034, -1.75210, -0.75500], abs=1e-4)


def test_any_missing_weight_is_an_error():
    weights = quantizer_weights()
    used = [name for name in weights if "blocks.2" not in name]
    for lost in [*used[::7], "visual_encoder.blocks.1.attn.v_bias"]:
        with pytest.raises(SetupError, match="lacks 1 weights"):
            load_quantizer({name: x for name, x in weights.items() if name != lost}, Sizes(**SIZES))
    with pytest.raises(SetupError, match=r"codebook is \[8192, 8\]; `options.sizes` has \[512, 8\]"):
        load_quantizer(weights, Sizes(**SIZES, codebook_size=512))


def test_a_checkpoint_that_holds_code_is_not_read(tmp_path):
    torch.save({"weight": Path("any object")}, file := tmp_path / "seed_quantizer.pt")
    with pytest.raises(Exception, match="Weights only load failed"):
        read_weights(file, file)


def test_a_missing_vit_is_named(folder, tmp_path):
    with pytest.raises(SetupError, match=r"has no ViT.*options\.vit"):
        read_weights(folder / "tokenizer" / "seed_quantizer.pt", tmp_path / "eva_vit_g.pth")
