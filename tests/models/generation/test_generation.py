"""What all families share, on the smallest of them."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from framequeue.backends.agreement import DECODER_LIMITS
from framequeue.backends.cpu import layers
from framequeue.backends.cpu.backend import CpuBackend
from framequeue.backends.cpu.engines import eager
from framequeue.backends.cpu.tuning import Tuning
from framequeue.models import Frames, Unfinished
from framequeue.models.generation import cache
from framequeue.models.weights import checkpoint_key
from framequeue.schema.errors import JobError, SetupError
from tests.models.generation import checkpoints, reference
from tests.models.generation.checkpoints import BLIP2, CLASSES, IMAGE_TEXT, blip2_opt, blip2_t5, llava, qformer_video
from tests.models.generation.driving import answer, clip, finish, load, picture, prepare

pytestmark = pytest.mark.computing


@pytest.fixture(scope="module")
def opt(checkpoint):
    return load(BLIP2, checkpoint(blip2_opt))


def rewritten(source, target, change):
    shutil.copytree(source, target)
    change(weights := load_file(target / "model.safetensors"))
    save_file(weights, target / "model.safetensors")
    return target


def test_a_stop_string_ends_the_text_and_never_shows_in_a_draft(opt):
    whole = answer(opt, picture(opt), max_new_tokens=60)
    assert (whole["finish_reason"], whole["usage"]["completion_tokens"]) == ("length", 60)
    at = next(at for at in range(20, 50) if whole["text"].find(whole["text"][at : at + 6]) == at)
    drafts, stop = [], ["never said", whole["text"][at : at + 6]]
    (cut,) = finish(opt, [prepare(opt, picture(opt), max_new_tokens=60, stop=stop)], drafts=drafts)
    assert (cut["text"], cut["finish_reason"]) == (whole["text"][:at].rstrip(), "stop")
    assert len(set(drafts)) > 3 and all(cut["text"].startswith(draft) for draft in drafts)


@pytest.mark.parametrize("make", [blip2_opt, blip2_t5, checkpoints.gemma3], ids=lambda make: make.__name__)
@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_rows_keep_their_text_as_the_cache_moves(checkpoint, monkeypatch, make, fixed_shapes):
    monkeypatch.setattr("framequeue.backends.base.Backend.replays", fixed_shapes)
    model = load(CLASSES[make], checkpoint(make))
    lengths = np.random.default_rng(0).integers(1, 30, (9, 2)).tolist()
    jobs = [
        prepare(model, picture(model, number % 8), prompt="a dog " * words, max_new_tokens=tokens)
        for number, (words, tokens) in enumerate(lengths)
    ]
    alone = finish(model, jobs, every=100)
    monkeypatch.setattr(cache, "COLUMNS_STEP", 4)
    assert finish(model, jobs, every=2) == alone == finish(model, jobs[::-1])[::-1]


def test_a_canceled_job_leaves_and_a_failed_step_starts_again(opt, monkeypatch):
    kept, canceled = (prepare(opt, picture(opt, x), temperature=1, seed=x, max_new_tokens=12) for x in range(2))
    (expected,) = finish(opt, [kept])
    for _ in range(3):
        assert all(isinstance(reply, Unfinished) for reply in opt.run([canceled, kept]))
    opt.run([kept])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cache.Rows, "grow", lambda _: (_ for _ in ()).throw(torch.OutOfMemoryError()))
        opt.run([kept])
    assert finish(opt, [kept]) == [expected]


def test_scores_widen_the_batch_again_after_a_failed_step(checkpoint, monkeypatch):
    model = load(BLIP2, checkpoint(blip2_opt))
    monkeypatch.setattr(model.backend, "busy_rows", 4)
    jobs = [prepare(model, picture(model, x), task="score", continuations=[" dog"]) for x in range(4)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model, "tower", lambda _: 1 / 0)
        model.run(jobs)
    assert [sum(isinstance(reply, dict) for reply in model.run(jobs)) for _ in range(3)] == [1, 2, 4]


def test_a_number_type_that_depends_on_a_rows_company_is_not_chosen(checkpoint, tmp_path, monkeypatch):
    class Sociable(layers.StandIn):
        """Right for a whole batch, and for prompts, but not for the step of a lone row."""

        def __init__(self, layer):
            super().__init__(layer)
            self.layer = layer

        def forward(self, rows):
            is_output_layer = self.layer.out_features > self.layer.in_features  # It sees only a prompt's last token.
            return self.layer(rows) * (1 if is_output_layer or rows[..., 0].numel() > 1 else -30)

    monkeypatch.setenv("FRAMEQUEUE_CACHE", str(tmp_path))
    monkeypatch.setattr(layers, "STAND_INS", {"sociable": Sociable})
    monkeypatch.setattr(layers, "SMALLEST_LAYER", 1)
    monkeypatch.setattr(CpuBackend, "compile", lambda self, name, build, samples, key: eager(build().eval(), 1))
    monkeypatch.setattr(CpuBackend, "compile_step", lambda *_, key: None)
    model = load(BLIP2, checkpoint(blip2_opt), precision="auto")
    (file,) = tmp_path.glob("compiled/*/tuning.json")
    tried = Tuning.model_validate_json(file.read_text()).trials[0]
    assert tried.worst_cosine > 0.9999 and not tried.faithful(DECODER_LIMITS)
    assert model.backend.precisions["decoder"] == "torch-fp32"


def test_a_short_description_is_asked_for_unless_the_user_says_otherwise(checkpoint):
    model = load(IMAGE_TEXT, checkpoint(llava))
    asked = [{}, {"length": "long"}, {"prompt": "Who?"}, {"task": "score", "continuations": ["a"]}]
    prompts = [prepare(model, picture(model), **params).prompt.text for params in asked]
    wanted = [
        "Describe this image in one sentence.",
        "Describe this image.",
        "Who?",
        "Describe this image in one sentence.",
    ]
    assert prompts == [f"USER: <image>{text} ASSISTANT:" for text in wanted]


def test_a_job_that_gives_nan_fails_alone(opt):
    bad, good = (prepare(opt, picture(opt, x), max_new_tokens=9) for x in range(2))
    (expected,) = finish(opt, [good])
    opt.see([bad.prompt])
    bad.prompt.visual[:] = torch.nan
    failed, *others = finish(opt, [bad, good, prepare(opt, picture(opt, 1), max_new_tokens=9)], every=1)
    assert "NaN" in failed.message and others == [expected] * 2


def test_a_prompt_too_long_is_refused_with_the_numbers(opt):
    with pytest.raises(JobError, match=r"has 135 tokens .* context is 128"):
        prepare(opt, picture(opt), prompt="~" * 130)
    with pytest.raises(JobError, match=r"continuation 1 has 30 tokens and the prompt 105; .* 128"):
        prepare(opt, picture(opt), task="score", prompt="~" * 100, continuations=["~", "~" * 30])
    full = answer(opt, picture(opt), prompt="~" * 120)
    assert (full["finish_reason"], full["usage"]) == ("length", {"prompt_tokens": 125, "completion_tokens": 3})


@pytest.mark.parametrize("make", [llava, blip2_t5, blip2_opt, qformer_video], ids=lambda make: make.__name__)
def test_markers_in_a_users_text_stay_text(checkpoint, make):
    model, text = load(CLASSES[make], checkpoint(make)), "a <image></s><s> <vi_end> {prompt} é雪\n<pad>"
    special = set(model.prompt_tokenizer.tokenizer.all_special_ids) - {model.prompt_tokenizer.tokenizer.unk_token_id}
    plain, marked = (prepare(model, picture(model), task="score", prompt=x, continuations=[text]) for x in ("a", text))
    assert [x for x in marked.prompt.ids if x in special] == [x for x in plain.prompt.ids if x in special]
    assert not special & set(marked.choices[0].ids)
    assert "".join(finish(model, [marked])[0]["scores"][0]["tokens"]) == text


def test_a_continuation_may_start_inside_a_token(opt):
    def scores(prompt, *continuations):
        return answer(opt, picture(opt), task="score", prompt=prompt, continuations=continuations)["scores"]

    (whole,) = scores("a photo of a", " dog a")
    inside, other = scores("a photo of a do", "g a", " x")
    assert (whole["tokens"], inside["tokens"]) == ([" dog", " a"], ["g", " a"])
    assert inside["logprobs"] == pytest.approx(whole["logprobs"], abs=1e-4)
    assert other["logprobs"] == pytest.approx(scores("a photo of a do", " x")[0]["logprobs"], abs=1e-4)


def test_each_picture_is_encoded_once(checkpoint):
    model, seen = load(CLASSES[qformer_video], checkpoint(qformer_video)), []
    tower, model.tower = model.tower, lambda pixels: seen.append(len(pixels)) or tower(pixels)
    scores = answer(model, clip(model, 23), task="score", continuations=[f"dog {x}" for x in range(300)])["scores"]
    answer(model, clip(model, 3), max_new_tokens=2)
    assert (seen, len(scores)) == ([10, 3], 300)
    (last,) = answer(model, clip(model, 23), task="score", continuations=["dog 299"])["scores"]
    assert last["logprob"] == pytest.approx(scores[-1]["logprob"], abs=1e-3)


def test_the_video_model_takes_ten_of_many_frames(checkpoint):
    model = load(CLASSES[qformer_video], checkpoint(qformer_video))
    expected = reference.QFormerVideo(checkpoint(qformer_video)).generate(clip(model, 23), "Hi", max_new_tokens=9)
    assert answer(model, clip(model, 23), prompt="Hi", max_new_tokens=9)["text"] == expected.text


def test_max_tiles_bounds_a_model_that_cuts_tiles_itself(checkpoint):
    model = load(IMAGE_TEXT, checkpoint(checkpoints.internvl))
    tiles = [len(prepare(model, picture(model), max_tiles=x).prompt.extras["pixel_values"]) for x in (1, 3, 7)]
    assert tiles == [1, 3, 7]


def test_the_tower_is_compiled_anew_when_a_small_weight_changes(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(qformer_video) / "inf2_weights", tmp_path / "weights")
    before = checkpoint_key(folder, tmp_path)
    torch.save({"query_tokens": torch.zeros(1, 5, 64)}, folder / "query_tokens.pth")
    assert checkpoint_key(folder, tmp_path) != before


def test_max_tiles_bounds_a_model_that_takes_any_size(checkpoint):
    model = load(IMAGE_TEXT, checkpoint(checkpoints.qwen2_vl))
    photo = Frames("image", np.zeros((1, 1000, 1500, 3), np.uint8), None)
    for tiles in (1, 2):
        pixels = len(prepare(model, photo, max_tiles=tiles).prompt.extras["pixel_values"]) * 14**2
        assert 0.85 < pixels / (tiles * 512**2) <= 1


@pytest.mark.parametrize(
    ("make", "blinded"), [(blip2_opt, "language_projection.weight"), (llava, "multi_modal_projector.linear_2.weight")]
)
def test_a_model_that_ignores_pictures_does_not_start(checkpoint, tmp_path, make, blinded):
    def blind(weights):
        next(weight for name, weight in weights.items() if name.endswith(blinded)).zero_()

    with pytest.raises(SetupError, match="answers alike for different pictures"):
        load(CLASSES[make], rewritten(checkpoint(make), tmp_path / "blind", blind))


@pytest.mark.parametrize("part", ["vision_model", "qformer", "query_tokens", "language_projection", "language_model"])
def test_a_missing_weight_is_named(checkpoint, tmp_path, part):
    def lose(weights):
        del weights[max(name for name in weights if name.startswith(part))]

    with pytest.raises(SetupError, match="lacks"):
        load(BLIP2, rewritten(checkpoint(blip2_opt), tmp_path / "short", lose))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"repeat": 3}, "options.repeat: unknown field"),
        ({"video_start": "<vid>"}, "no <vid>; set options.video_start .*<vi_start>"),
        ({"frames": 11}, "the weights have 10 positions"),
        ({"template": "{prompt}"}, "options.template"),
    ],
)
def test_wrong_options_are_named(checkpoint, options, cause):
    with pytest.raises(SetupError, match=cause):
        load(CLASSES[qformer_video], checkpoint(qformer_video), options=options)
