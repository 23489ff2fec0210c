"""The unCLIP pipeline, its failures, offload, and ways of loading."""

import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tests.models.generation.driving
from framequeue.models import ImageIds, Unfinished
from framequeue.models.seed.placement import Placement
from framequeue.schema.errors import JobError, SetupError
from tests.models.generation.driving import answer, finish, load, picture, prepare
from tests.models.seed.checkpoints import SEED, options

pytestmark = pytest.mark.computing

A, B, C = (ImageIds(list(range(start, start + 32))) for start in (0, 500, 8160))
DRAW = {"task": "generate", "force_image": True, "max_new_tokens": 40, "seed": 1}


@pytest.fixture(scope="module")
def offloaded(folder):
    return load(SEED, folder / "llama", options=options(folder, steps=2, offload=True))


@pytest.fixture
def moves(offloaded, monkeypatch):
    """Names a device that this host need not have, and notes each move in place of making it."""
    noted = []
    parts = {offloaded._encoder_placement: "encoder", offloaded._painter.placement: "painter"}

    def move(placement, device):
        noted.append((parts[placement], "back" if type(device) is str else "out"))

    for placement in parts:
        monkeypatch.setattr(placement, "device", torch.device("cpu"))
    monkeypatch.setattr(Placement, "_move", move)
    return noted


def break_picture(model, monkeypatch, ids, fault):
    embed = model._painter._embedder.forward
    monkeypatch.setattr(
        model._painter._embedder, "forward", lambda x: fault(embed(x)) if x[0, 0] == ids[0] else embed(x)
    )


def test_a_picture_is_the_stock_pipelines(folder):
    model = load(SEED, folder / "llama", options=options(folder))
    stock = diffusers.StableUnCLIPImg2ImgPipeline.from_pretrained(folder / "unclip")
    settings = {"prompt": "", "guidance_scale": 10, "num_inference_steps": 20, "noise_level": 0}
    vector = model._painter._embedder(torch.tensor([A.ids]))
    (expected,) = stock(image_embeds=vector, generator=torch.Generator().manual_seed(7), **settings).images
    assert answer(model, A, task="detokenize", seed=7)["images"] == [expected]
    assert np.asarray(expected).std() > 10


def test_a_picture_follows_from_its_ids_and_seed_alone(model):
    asked = [((A,), 1), ((B, A), 1), ((A,), 2)]
    (a,), (b, again), (other,) = (
        x["images"] for x in finish(model, [prepare(model, *ids, task="detokenize", seed=x) for ids, x in asked])
    )
    assert a == again and b != a != other
    made = answer(model, prompt="a dog", **DRAW)
    assert answer(model, *map(ImageIds, made["image_ids"]), task="detokenize", seed=1)["images"] == made["images"]


@pytest.mark.parametrize(("fault", "cause"), [(lambda x: x * torch.nan, "NaN"), (lambda x: 1 / 0, "ZeroDivisionError")])
def test_a_picture_that_fails_leaves_the_rest(model, monkeypatch, fault, cause):
    whole, made = answer(model, A, B, C, task="detokenize", seed=1), answer(model, prompt="a dog", **DRAW)
    break_picture(model, monkeypatch, B.ids, fault)
    break_picture(model, monkeypatch, made["image_ids"][0], fault)
    orders = [prepare(model, *ids, task="detokenize", seed=1) for ids in ((A, B, C), (B,))]
    some, none, text = finish(model, [*orders, prepare(model, prompt="a dog", **DRAW)])
    assert some["images"] == [whole["images"][0], None, whole["images"][2]]
    assert len(some["warnings"]) == 1 and "picture 1" in some["warnings"][0] and cause in some["warnings"][0]
    assert isinstance(none, JobError) and cause in none.message
    assert text == made | {"images": [None], "warnings": text["warnings"]} and cause in text["warnings"][0]


def test_a_job_ends_with_its_own_picture_and_not_the_batchs(model):
    first, second = model.run([prepare(model, ids, task="detokenize") for ids in (A, B)])
    assert first["images"] and isinstance(second, Unfinished)


def test_offloaded_parts_move_once_a_batch(model, offloaded, moves):
    def batch(model):
        asked = [DRAW | {"prompt": "<image>", "max_new_tokens": 34 + 3 * x} for x in range(5)]
        return [prepare(model, picture(model, number), **params) for number, params in enumerate(asked)]

    results = finish(offloaded, batch(offloaded))
    assert moves == [("encoder", "out"), ("encoder", "back"), ("painter", "out"), ("painter", "back")]
    assert results == finish(model, batch(model)) and len({x["usage"]["completion_tokens"] for x in results}) > 2


def test_a_picture_does_not_wait_for_answers_that_came_later(offloaded, moves):
    early, late = (prepare(offloaded, prompt="a dog", **DRAW | {"max_new_tokens": 34}) for _ in range(2))
    for _ in range(33):
        offloaded.run([early])
    offloaded.run([early, late])
    later = prepare(offloaded, prompt="sunset", **DRAW)
    while isinstance((replies := offloaded.run([early, late, later]))[0], Unfinished):
        pass
    assert replies[1]["images"] and isinstance(replies[2], Unfinished)


def test_offloaded_parts_are_put_back_after_an_error(offloaded, moves, monkeypatch):
    with offloaded._encoder.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        answer(offloaded, picture(offloaded), task="tokenize")
    break_picture(offloaded, monkeypatch, A.ids, lambda _: 1 / 0)
    assert answer(offloaded, A, B, task="detokenize")["images"][0] is None
    assert [way for _, way in moves] == ["out", "back"] * 2


def test_a_device_with_no_room_for_the_pipeline_leaves_the_text(offloaded, moves, monkeypatch):
    def fail_to_arrive(placement, device, move=Placement._move):
        move(placement, device)
        if moves[-1][1] == "out":
            raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Placement, "_move", fail_to_arrive)
    result = answer(offloaded, prompt="a dog", **DRAW)
    assert result["text"].startswith("<image>") and result["images"] == [None] and "no room" in result["warnings"][0]
    assert moves == [("painter", "out"), ("painter", "back")]


def test_the_picture_parts_go_to_the_second_device(folder, monkeypatch):
    def open_backend(*arguments, open=tests.models.generation.driving.open_backend):
        (backend := open(*arguments)).second_device = "cpu:1"
        return backend

    devices = []
    monkeypatch.setattr(tests.models.generation.driving, "open_backend", open_backend)
    monkeypatch.setattr(Placement, "_move", lambda _, device: devices.append(device))
    load(SEED, folder / "llama", options=options(folder))
    assert devices == ["cpu:1"] * 2


def test_eight_bits(folder):
    model = load(SEED, folder / "llama", precision="8bit", options=options(folder, steps=2))
    assert model._scheduler._decoder.model.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
    result = answer(model, picture(model), prompt="<image> a dog", num_beams=2, **DRAW)
    assert len(result["image_ids"][0]) == 32 and result["images"][0].size == (16, 16)


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder", "image_normalizer"])
def test_a_weight_that_the_pipeline_lacks_is_an_error(folder, tmp_path, part):
    (file,) = (shutil.copytree(folder / "unclip", tmp_path / "unclip") / part).glob("*.safetensors")
    save_file(dict(list(load_file(file).items())[1:]), file, {"format": "pt"})
    with pytest.raises(SetupError, match=f"{part} lacks 1 weights"):
        load(SEED, folder / "llama", options=options(folder, unclip=str(tmp_path / "unclip")))


def test_the_missing_extra_is_named_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(SetupError, match=r"needs diffusers; install framequeue\[pictures\]"):
        load(SEED, "nobody/must-not-be-downloaded")
