"""The video model on the fake SDK, against transformers' own `generate`."""

import json
import shutil
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from framequeue.backends.neuron.mistral_weights import Checkpoint
from framequeue.schema.errors import SetupError
from tests.models.generation import checkpoints, reference
from tests.models.generation.driving import answer, clip, finish, load, prepare

pytestmark = pytest.mark.computing

VIDEO = checkpoints.CLASSES[checkpoints.qformer_video]
SHORT, LONG = "What is it?", "Say what two children fly on a windy beach while their parents watch. " * 18


def test_captions_and_scores_that_share_two_slots(chip, video_folder):
    ours, theirs = load(VIDEO, video_folder, device="neuron", batch_size=2), reference.QFormerVideo(video_folder)
    cases = [(clip(ours, 3), SHORT, 12), (clip(ours, 10), LONG, 3), (clip(ours, 1), SHORT, 7)]
    captions = [prepare(ours, shown, prompt=prompt, max_new_tokens=count) for shown, prompt, count in cases]
    assert len(captions[0].prompt.ids) < 640 < len(captions[1].prompt.ids)  # One for each padded length.
    scoring = prepare(ours, cases[2][0], task="score", prompt=SHORT, continuations=[" sunset", " a photo of a dog"])
    # The score comes while the first caption is under way, and must leave it unharmed.
    first, second, scored, third = finish(ours, [*captions[:2], scoring, captions[2]])
    expected = [theirs.generate(shown, prompt, max_new_tokens=count).text for shown, prompt, count in cases]
    assert [x["text"] for x in (first, second, third)] == expected and len(set(expected)) == 3
    for score in scored["scores"]:
        script = iter(tokens := theirs.tokenizer(score["continuation"], add_special_tokens=False).input_ids)
        forced = {"max_new_tokens": len(tokens), "prefix_allowed_tokens_fn": lambda *_, x=script: [next(x)]}
        assert score["logprobs"] == pytest.approx(theirs.generate(cases[2][0], SHORT, **forced).logprobs, abs=2e-3)


def trace_as_its_users_did(sdk, folder):
    """Leaves the two graphs in place of the two transformers models."""
    vision = hf.Blip2VisionModel.from_pretrained(folder / "vision")
    vision.post_layernorm = torch.nn.Identity()
    qformer = hf.Blip2QFormerModel.from_pretrained(folder / "qformer")

    class Vit(torch.nn.Sequential):
        def forward(self, pixels):
            return self[0](pixels).last_hidden_state

    class Bert(torch.nn.Sequential):
        def forward(self, queries, features, mask):
            answers = self[0](queries, encoder_hidden_states=features * mask[..., None]).last_hidden_state
            return {"last_hidden_state": answers}

    inputs = (torch.zeros(70, 4, 64), torch.zeros(70, 257, 64), torch.ones(70, 257, dtype=torch.int64))
    torch.jit.save(sdk.trace(Bert(qformer), inputs), str(folder / "inf2_weights" / "neuron_bert.pth"))
    graph = sdk.trace(Vit(vision), torch.zeros(7, 3, 224, 224))
    torch.jit.save(graph, str(folder / "inf2_weights" / "neuron_eva_vit_batch7.pth"))
    for name in ("vision", "qformer"):
        shutil.rmtree(folder / name)


def test_existing_graphs_load_as_they_are_before_an_int8_decoder(chip, video_copy, monkeypatch):
    config = hf.Blip2VisionConfig(**checkpoints.TEXT, image_size=224, patch_size=14)
    checkpoints.scrambled(hf.Blip2VisionModel(config)).save_pretrained(video_copy / "vision")
    on_the_cpu = load(VIDEO, video_copy)
    trace_as_its_users_did(chip, video_copy)
    monkeypatch.delattr(chip, "trace")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # The image has none.
    ours = load(VIDEO, video_copy, device="neuron", precision="8bit", batch_size=1)
    assert ours.backend.precisions == {"ViT": "neuron-traced", "Q-Former": "neuron-traced", "decoder": "neuron-int8"}
    shown = clip(ours, 10)
    assert ours.tower(shown.pixels) == pytest.approx(on_the_cpu.tower(shown.pixels), abs=1e-3)
    options = {"task": "score", "continuations": [" two children fly a red kite"]}
    rounded, exact = (torch.tensor(answer(x, shown, **options)["scores"][0]["logprobs"]) for x in (ours, on_the_cpu))
    assert 0.001 < (rounded - exact).abs().mean() < 0.1

    (video_copy / "inf2_weights" / "neuron_bert.pth").write_text("not a graph")
    with pytest.raises(SetupError, match=r"cannot load .*neuron_bert\.pth"):
        load(VIDEO, video_copy, device="neuron")


def checkpoint_with(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, torch.zeros(config["vocab_size"], 64))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "only a 'mistral' one"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[96, 64\]"),
        ({"sliding_window": 1024}, "options.context to at most the model's sliding window, 1024"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "'linear' rotary scaling"),
    ],
)
def test_a_decoder_that_would_run_wrongly_is_refused(video_copy, changes, message):
    with pytest.raises(SetupError, match=message):
        checkpoint_with(video_copy, **changes).as_llama(4096)


def test_a_missing_weight_is_refused(video_copy):
    weights = load_file(video_copy / "model.safetensors")
    save_file({name: x for name, x in weights.items() if name != "lm_head.weight"}, video_copy / "model.safetensors")
    with pytest.raises(SetupError, match=r"lacks the weight lm_head\.weight"):
        checkpoint_with(video_copy)
