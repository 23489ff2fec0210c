"""Captions through the queue, and the protocols of the captioning servers as their clients speak them."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from framequeue.models import Frames, sample_pictures
from framequeue.models.image_text.model import default_prompt
from tests.api.test_event_stream import events, read_until
from tests.media.test_animations import animation
from tests.models.generation import reference
from tests.models.generation.checkpoints import CLASSES, blip2_opt, blip2_t5, qformer_video
from tests.support.inputs import BLUE, RED, encoded, picture, video
from tests.support.servers import Site

pytestmark = pytest.mark.computing

PIXELS = sample_pictures((32, 32), 25)
PICTURES = [base64.b64encode(encoded(Image.fromarray(pixels))).decode() for pixels in PIXELS]
FIRST = Frames("image", PIXELS[:1], None)


@pytest.fixture(scope="module")
def site(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("captioning")
    tables = [
        f'[models.{make.__name__}]\nclass = "{CLASSES[make]}"\nsource = "{checkpoint(make)}"'
        for make in (blip2_t5, blip2_opt, qformer_video)
    ]
    (catalog := folder / "catalog.toml").write_text(
        "".join(f'{table}\nprecision = "exact"\n' for table in [*tables, "[models.smolvlm2-256m]"])
    )
    with Site(folder, catalog=catalog) as site:
        yield site


@pytest.fixture(scope="module")
def service(site):
    return site.listen("serve")


def smol(service, *inputs, task="caption", **params):
    return service.finished(service.submit(*inputs, task=task, model="smolvlm2-256m", params=params), 280)


def test_a_photo_streams_transformers_own_text_and_scores_as_it_was_generated(service):
    plain = reference.ImageText("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    photo = sample_pictures((900, 620), 4)[1]
    expected = plain.generate(Frames("image", photo[None], None), default_prompt("image"), max_new_tokens=12)
    file = encoded(Image.fromarray(photo))
    job = service.submit(file, task="caption", model="smolvlm2-256m", params={"max_new_tokens": 12})
    stream = list(events(service, job))
    read_until(stream, expected.text)
    assert sum(name == "text" for name, _ in stream) > 1
    assert stream[-1][1]["result"]["text"] == expected.text
    (score,) = smol(service, file, task="score", continuations=[expected.text])["result"]["scores"]
    assert score["logprobs"] == pytest.approx(expected.logprobs, abs=2e-3)


@pytest.mark.slow
def test_tiles_are_bounded_and_too_many_frames_refused(service):
    def tiles(**params):
        job = smol(service, picture(size=(1600, 700)), max_new_tokens=1, **params)
        return job["result"]["usage"]["prompt_tokens"] // 64

    assert (tiles(), tiles(max_tiles=2), tiles(max_tiles=6)) == (1, 1, 3)
    error = smol(service, video([RED] * 3), frames=120)["error"]
    assert error["code"] == "prompt_too_long" and "8192" in error["message"]
    assert "one video" in smol(service, video([RED]), picture())["error"]["message"]


@pytest.mark.slow
def test_segments_and_ready_cut_frames_of_any_sizes(service):
    question = {"prompt": "What colour is it? One word.", "max_new_tokens": 4}
    result = smol(service, video([RED, BLUE]), frames=1, segment_seconds=1, **question)["result"]
    assert [(x["start"], x["text"].lower().strip(".")) for x in result["segments"]] == [(0, "red"), (1, "blue")]
    frames = [f"data:;base64,{base64.b64encode(picture(BLUE, size)).decode()}" for size in ((64, 48), (3, 90))]
    assert "blue" in smol(service, {"frames": frames}, **question)["result"]["text"].lower()


def test_an_animation_is_a_video_alone_and_its_first_frame_among_pictures(service):
    gif = animation("GIF", [100] * 3)
    kinds = [
        [x["kind"] for x in smol(service, *inputs, max_new_tokens=1, frames=2)["media"]]
        for inputs in ([gif], [gif, picture()])
    ]
    assert kinds == [["video"], ["image", "image"]]


def test_more_tiles_change_nothing_for_a_model_of_one_size(service):
    params = [{"max_new_tokens": 5, "max_tiles": tiles} for tiles in (1, 9)]
    one, many = (service.run(picture(), task="caption", model="blip2_opt", params=x)["result"] for x in params)
    assert one["text"] and one == many


@pytest.mark.parametrize("make", [blip2_t5, blip2_opt], ids=["t5", "opt"])
def test_the_blip2_protocol(service, checkpoint, make):
    def ask(**inputs):
        body = json.dumps({"inputs": inputs | {"image": PICTURES[0]}})  # With no content type.
        return service.post(f"/compat/{make.__name__}/", content=body).raise_for_status().json()

    prompt = "Translate to German: The house is wonderful."
    said = reference.Blip2(checkpoint(make)).generate(FIRST, prompt, max_new_tokens=10)
    asked = {"mode": "generate_text", "input_text": prompt, "max_new_tokens": 10, "temperature": 2}
    assert ask(**asked, stop=None) == ask(**asked, stop="") == {"output_text": said.text}
    assert ask(**asked, stop=said.text[-3:])["output_text"] == said.text.partition(said.text[-3:])[0].strip()

    scored = ask(mode="get_continuation_likelihood", prompt=prompt, continuation=" Das  Haus, schön ")
    assert "".join(scored["tokens"]) == scored["prompt"] + scored["continuation"] == prompt + " Das  Haus, schön "
    assert (scored["tokens"][0], scored["logprobs"][0]) == (prompt, None)
    assert len(scored["logprobs"]) == len(scored["tokens"]) > 3 and np.all(np.array(scored["logprobs"][1:]) < 0)


def test_the_video_protocol(service, checkpoint):
    def describe(**body):
        return service.post("/compat/qformer_video/generate", json={"images": PICTURES} | body).json()

    plain, shown = reference.QFormerVideo(checkpoint(qformer_video)), Frames("video", PIXELS, None)
    said = plain.generate(shown, "Please describe this video in detail.", max_new_tokens=256, no_repeat_ngram_size=3)
    jobs = len(service.get("/v1/jobs").json()["jobs"])
    # With a temperature and a top_p of 0.1, only the likeliest token is left.
    assert describe() == describe(parameters={"top_k": None, "temperature": 0}) == {"generated_text": said.text}
    assert len(describe(parameters={"max_new_tokens": 3})["generated_text"]) < len(said.text)
    assert len(service.get("/v1/jobs").json()["jobs"]) == jobs


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("blip2_opt/", {"inputs": {"mode": "dream"}}, 422, "generate_text"),
        ("blip2_opt", {"inputs": {"mode": "generate_text", "image": "%%%"}}, 422, "base64"),
        ("qformer_video/generate", {"images": []}, 422, "images"),
        ("qformer_video/generate", {"images": [PICTURES[0], "AAAA"]}, 422, "frame 1"),
        ("qformer_video/generate", {"images": PICTURES, "parameters": {"num_beams": 4}}, 422, "num_beams"),
        ("siglip-base/generate", {"images": PICTURES}, 422, "cannot caption"),
        ("nobody/generate", {"images": PICTURES}, 404, "no model"),
    ],
)
def test_protocol_errors_are_json_with_a_detail(service, path, body, status, cause):
    reply = service.post(f"/compat/{path}", json=body)
    assert reply.status_code == status and cause in reply.json()["detail"]
