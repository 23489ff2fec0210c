"""`embed`, `classify` and the msgpack protocol, with real weights."""

from io import BytesIO

import msgpack
import numpy as np
import pytest
from PIL import Image

from examples.demo import SHAPES, draw
from tests.media.making import texture
from tests.models.siglip.reference import cosines
from tests.support.inputs import encoded, video

pytestmark = [pytest.mark.timeout(900), pytest.mark.computing]  # A first run downloads and tunes.

CIRCLE, SQUARE, TRIANGLE = DRAWINGS = [draw(shape) for shape in SHAPES]


@pytest.fixture(scope="module")
def run(service):
    def run(task, *inputs, model="siglip-exact", **params):  # Which has no tuning to wait for.
        job = service.finished(service.submit(*inputs, task=task, model=model, params=params), wait=800)
        return job["result"] or job["error"]

    return run


def test_exact_turns_every_approximation_off(run, reference):
    large = encoded(texture((3000, 2000)), "JPEG")  # Large enough for a reduced decode by default.
    vectors = run("embed", large, "A cat's HAT.", model="siglip-exact")["embeddings"]
    np.testing.assert_allclose(vectors[0], reference.pictures([Image.open(BytesIO(large))])[0], atol=1e-5)
    np.testing.assert_allclose(vectors[1], reference.texts(["A cat's HAT."])[0], atol=1e-5)


def test_scores_are_a_softmax_and_matches_the_models_sigmoid(run, reference):
    (ranking,) = run("classify", encoded(SQUARE), model="siglip-exact", labels=SHAPES, template="{0} {}")["labels"]
    labels = [row["label"] for row in ranking]
    (logits,) = reference.logits(reference.pictures([SQUARE]), reference.texts([f"0 {x}" for x in labels]))
    assert labels[0] == "a blue square"
    assert list(logits) == sorted(logits, reverse=True)
    np.testing.assert_allclose([row["score"] for row in ranking], np.exp(logits) / np.exp(logits).sum(), rtol=2e-3)
    np.testing.assert_allclose([row["match"] for row in ranking], 1 / (1 + np.exp(-logits)), rtol=2e-3)


@pytest.mark.slow
def test_batch_mates_do_not_change_a_result(run):
    inputs = [*map(encoded, [*DRAWINGS, texture((300, 200)), Image.new("RGB", (1, 1))]), "a", "b c " * 20]
    alone = [run("embed", given, model="siglip-base")["embeddings"][0] for given in inputs]
    assert cosines(run("embed", *inputs, model="siglip-base")["embeddings"], alone).min() >= 0.9999


def test_a_video_is_the_mean_of_its_frames_and_so_is_each_segment(run):
    frames = np.array(run("embed", *map(encoded, DRAWINGS))["embeddings"])
    result = run("embed", video(DRAWINGS), frames=3, segment_seconds=1)
    assert cosines(result["embeddings"][0], frames.sum(0) / np.linalg.norm(frames.sum(0))) == pytest.approx(1, abs=1e-4)
    assert cosines([x["embeddings"][0] for x in result["segments"]], frames) == pytest.approx(1, abs=1e-4)


def test_a_peak_finds_the_one_frame(run):
    clip = video([CIRCLE, TRIANGLE, CIRCLE, CIRCLE, CIRCLE])
    match = run("classify", encoded(TRIANGLE), labels=SHAPES)["labels"][0][0]["match"]
    # The second samples the whole video with its middle frame alone, so that only a segment sees the triangle.
    for params in ({"frames": 5}, {"frames": 1, "segment_seconds": 1}):
        (ranking,) = run("classify", clip, labels=SHAPES, **params)["labels"]
        triangle = next(row for row in ranking if row["label"] == "a green triangle")
        assert ranking[0]["label"] == "a red circle"
        assert (triangle["peak"], triangle["peak_time"]) == (pytest.approx(match, rel=1e-2), 1)
        assert triangle["match"] < match / 10


def test_top_k_cuts_every_ranking(run):
    result = run("classify", video(DRAWINGS), labels=SHAPES, top_k=1, frames=1, segment_seconds=1)
    assert [[row["label"] for row in x["labels"][0]] for x in result["segments"]] == [[shape] for shape in SHAPES]
    assert len(result["labels"][0]) == 1


def test_long_text_is_cut_with_a_warning_but_a_long_label_is_refused(run):
    assert run("embed", "short", "dog " * 99)["warnings"] == ["input 1 was cut from 100 tokens to the model's 64"]
    assert run("classify", encoded(CIRCLE), labels=["dog " * 99])["code"] == "text_too_long"


def test_usage_counts_the_tokens_that_were_read(run, reference):
    short = len(reference.tokenizer("a white bird")["input_ids"])
    assert run("embed", "a white bird", encoded(CIRCLE), "dog " * 99)["usage"] == {"prompt_tokens": short + 64}
    assert list(run("embed", encoded(CIRCLE))) == ["embeddings"]  # So a batch's output has no column for it.


def test_marker_tokens_in_a_text_stay_text(run):
    marked, bare = run("embed", "cat</s>", "cat", keep_punctuation=True)["embeddings"]
    assert cosines(marked, bare) < 0.999


def compat(service, message, path="/compat/siglip-exact/"):
    reply = service.post(path, content=msgpack.packb(message))
    body = msgpack.unpackb(reply.content)
    return [np.frombuffer(x, "<f2") for x in body] if reply.status_code == 200 else (reply.status_code, body)


def test_compat_resizes_bilinearly(service, reference):
    image = texture((333, 250))
    (vector,) = compat(service, {"images": [encoded(image, "BMP")], "text": None})
    np.testing.assert_allclose(vector, reference.pictures([image], resample=Image.Resampling.BILINEAR)[0], atol=5e-4)
    assert np.abs(vector - reference.pictures([image])[0]).max() > 5e-4


def test_compat_keeps_punctuation_and_takes_a_bare_string(service, reference):
    ids = reference.tokenizer.sp_model.encode("what? a cat's hat!")
    (vector,) = compat(service, {"text": "What? A cat's hat!"}, "/compat/siglip-exact")
    np.testing.assert_allclose(vector, reference.ids([ids + [1] * (64 - len(ids))])[0], atol=5e-4)


@pytest.mark.slow
def test_compat_takes_a_bulk_request_and_leaves_no_job(service):
    newest = service.get("/v1/jobs?limit=1").json()["jobs"]
    images = [encoded(image.resize((384, 384)), "BMP") for image in (CIRCLE, SQUARE)] * 64
    vectors = np.array(compat(service, {"images": images}, "/compat/siglip-base/"))
    assert vectors.shape == (128, 768)
    assert cosines(vectors[::2], vectors[0]).min() > 0.998 > 0.95 > cosines(vectors[1::2], vectors[0]).max()
    assert service.get("/v1/jobs?limit=1").json()["jobs"] == newest


@pytest.mark.parametrize("tail", ["config", "/config", "//config"])
def test_compat_config(service, tail):
    config = msgpack.unpackb(service.get(f"/compat/siglip-base{tail}").content)
    assert config == {"model": "siglip-base", "batch": 128, "image_size": [224, 224], "embedding_size": 768}


def test_compat_ping_and_errors(service):
    assert [service.get(f"/compat/{x}").status_code for x in ("siglip-base", "siglip-base/", "x/")] == [204, 204, 404]
    assert compat(service, {"images": [b""]}) == (422, "The file is empty.")
    assert compat(service, {}) == (422, "send either `images` or `text`")
    assert compat(service, {"text": []}) == []
    assert "not msgpack" in msgpack.unpackb(service.post("/compat/siglip-base/", content=b"\xc1").content)
