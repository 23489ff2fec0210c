"""`generate`, `tokenize` and `detokenize` through the queue, the command line, and the SEED server's protocol."""

import base64
import io
import json

import pytest
from PIL import Image

from framequeue.models import ImageIds, sample_pictures
from tests.models.generation.driving import answer
from tests.models.seed.checkpoints import catalog_table
from tests.support.inputs import encoded
from tests.support.servers import Api, Site

pytestmark = pytest.mark.computing

PHOTOS = [encoded(Image.fromarray(pixels)) for pixels in sample_pictures((90, 60), 3)]
IDS = list(range(32))
DRAW = {"force_image": True, "max_new_tokens": 40, "temperature": 1, "seed": 5}
KEY = "the-operators-key-for-these-tests"
COMPAT = "/compat/tiny/generate"


@pytest.fixture(scope="module")
def site(folder, tmp_path_factory):
    (catalog := folder / "catalog.toml").write_text(catalog_table("tiny", folder))
    with Site(tmp_path_factory.mktemp("generating"), catalog=catalog, key=KEY) as site:
        yield site


@pytest.fixture(scope="module")
def service(site):
    api = site.listen("serve")
    api.headers["Authorization"] = f"Bearer {KEY}"
    site.values["url"] = str(api.base_url)
    return api


def run(service, *inputs, task="generate", **params):
    job = service.finished(service.submit(*inputs, task=task, params=params), 280)
    assert job["status"] == "succeeded", job
    return job


def fetched(service, job):
    replies = [service.get(address).raise_for_status() for address in job["result"]["images"]]
    assert replies and {reply.headers["content-type"] for reply in replies} == {"image/png"}
    return [reply.content for reply in replies]


def test_a_conversation_goes_on_alike_by_ids_by_pixels_and_by_address(service):
    first = run(service, PHOTOS[0], prompt="<image> Draw it again.", **DRAW)
    said = first["result"]
    assert said["input_image_ids"] == run(service, PHOTOS[0], task="tokenize")["result"]["image_ids"]
    assert said["text"].count("<image>") == len(said["images"]) == len(said["image_ids"]) == 1

    def next_turn(*pictures):
        prompt = f"<image> Draw it again.\nASSISTANT: {said['text']}\nUSER: Now in green."
        job = run(service, *pictures, prompt=prompt, **DRAW)
        return job["result"] | {"images": fetched(service, job)}

    photo, drawn = ({"image_ids": ids} for ids in said["input_image_ids"] + said["image_ids"])
    assert next_turn(photo, drawn) == next_turn(PHOTOS[0], drawn) != next_turn(PHOTOS[1], drawn)
    assert next_turn(photo, {"url": said["images"][0]}) == next_turn(photo, *fetched(service, first))


def test_a_seed_gives_the_same_png_in_any_company(service, model):
    (alone,) = fetched(service, first := run(service, prompt="a dog", **DRAW))
    asked = [DRAW | {"prompt": "a dog", "seed": seed} for seed in (1, 2, 5, 3)]
    jobs = [service.submit(task="generate", params=params) for params in asked]
    pngs = [fetched(service, service.finished(job))[0] for job in jobs]
    assert pngs[2] == alone and len(set(pngs)) == 4
    (ids,) = first["result"]["image_ids"]
    assert fetched(service, run(service, {"image_ids": ids}, task="detokenize", seed=5)) == [alone]
    (drawn,) = answer(model, ImageIds(ids), task="detokenize", seed=5)["images"]
    assert Image.open(io.BytesIO(alone)).tobytes() == drawn.tobytes()


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_two_turns_as_the_seed_servers_client_has_them(service, method):
    def turn(text, images, **settings):
        reply = service.request(method, COMPAT, json={"text": text, "images": images} | settings)
        said = reply.raise_for_status().json()
        assert set(said) == {"text", "images", "images_ids", "error_msg"} and said["error_msg"] == []
        assert said["text"].count("<image>") == len(said["images"]) == len(said["images_ids"]) - len(images)
        assert all(len(ids) == 32 for ids in said["images_ids"])
        assert all(Image.open(io.BytesIO(base64.b64decode(x, validate=True))).format == "PNG" for x in said["images"])
        return said

    photo, opening = base64.b64encode(PHOTOS[0]).decode(), "USER: <image>Draw it again.\nASSISTANT:"
    first = turn(opening, [photo], force_boi=True, max_new_tokens=40)
    assert first["text"].startswith("<image>")
    text = f"{opening} {first['text']}\nUSER: Now in green.\nASSISTANT:"
    settings = {"temperature": 0, "top_p": 0, "num_beams": 2, "max_new_tokens": 36, "force_boi": True, "seed": 1}
    second = turn(text, first["images_ids"], **settings)
    assert second["images_ids"][:2] == first["images_ids"]
    assert second == turn(text, [photo, first["images_ids"][1]], **settings)


def test_the_compat_route_adds_no_template_and_leaves_no_files(service, site):
    def stored():
        return set((site.settings.data / "blobs").rglob("*"))

    expected = run(service, prompt="a dog", top_p=0.5, top_k=50, **DRAW | {"temperature": 0.7})["result"]
    before, asked = stored(), {"text": "USER: a dog\nASSISTANT:", "force_boi": True, "max_new_tokens": 40, "seed": 5}
    said = service.post(COMPAT, json=asked).json()
    assert (said["text"], said["images_ids"], stored()) == (expected["text"], expected["image_ids"], before)


@pytest.mark.parametrize(
    ("task", "inputs", "params", "cause"),
    [
        ("generate", [], {"prompt": "<image>"}, "one <image> for each picture; it has 1 for 0"),
        ("generate", [{"image_ids": IDS}], {"prompt": "Hi"}, "it has 0 for 1"),
        ("generate", [{"image_ids": IDS[1:]}], {"prompt": "<image>"}, "input 0: a picture has 32 ids, not 31"),
        ("generate", [{"text": "Hi"}], {"prompt": "<image>"}, "takes image or image_ids"),
        ("generate", [], {"prompt": "Hi", "force_image": True, "max_new_tokens": 33}, "takes 34 tokens"),
        ("detokenize", [{"image_ids": IDS}, {"image_ids": [*IDS[1:], 8192]}], {}, "input 1: ids go from 0 to 8191"),
        ("detokenize", [{"image_ids": [-1, *IDS[1:]]}], {}, "-1 is not one"),
        ("detokenize", [{"image_ids": [True, 1.5, *IDS[2:]]}], {}, "image_ids.0"),
        ("detokenize", [], {}, "at least one"),
        ("tokenize", [{"image_ids": IDS}], {}, "input 0 is image_ids; tokenize takes image"),
        ("tokenize", [{"url": f"/v1/jobs/{'0' * 32}/files/0.png"}], {}, "there is no job"),
        ("embed", [{"image_ids": IDS}], {}, "input 0 is image_ids"),
    ],
)
def test_faults_are_refused_at_submit(service, task, inputs, params, cause):
    reply = service.post("/v1/jobs", json={"task": task, "inputs": inputs, "params": params})
    assert reply.status_code == 422 and cause in reply.json()["detail"]


def test_the_compat_route_names_faults(service):
    assert "it has 1 for 0" in service.post(COMPAT, json={"text": "<image>"}).json()["detail"]
    assert "32 ids, not 2" in service.post(COMPAT, json={"text": "<image>", "images": [[1, 2]]}).json()["detail"]
    assert "cannot generate" in service.request("GET", "/compat/siglip-base/generate", json={"text": "a"}).text


def test_other_ids_are_another_request(service):
    def status(ids):
        job = {"task": "detokenize", "inputs": [{"image_ids": ids}]}
        return service.post("/v1/jobs", json=job, headers={"Idempotency-Key": "ids"}).status_code

    assert [status(IDS), status(IDS), status(IDS[::-1])] == [202, 202, 422]


def test_a_picture_is_its_owners_and_goes_with_its_job(service, site):
    job = run(service, {"image_ids": IDS}, {"image_ids": IDS[::-1]}, task="detokenize")
    address, files = job["result"]["images"][1], site.settings.data / "blobs" / "results"
    secret = service.post("/v1/keys", json={"name": "other"}).raise_for_status().json()["secret"]
    other = Api(service.base_url, headers={"Authorization": f"Bearer {secret}"})
    assert other.get(address).status_code == 404
    assert other.post("/v1/jobs", json={"task": "tokenize", "inputs": [{"url": address}]}).status_code == 422
    assert {service.get(address.replace("1.png", name)).status_code for name in ("2.png", "json", "..%2F1.png")} == {
        404
    }
    assert len(list(files.glob(f"{job['id']}.*.png"))) == 2
    service.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert service.get(address).status_code == 404 and not list(files.glob(f"{job['id']}*"))


def test_a_batch_refuses_a_task_that_draws(service):
    batch = {"source": "s3://photos/", "out": "s3://photos/out", "task": "generate", "params": {"prompt": "<image>"}}
    assert "a batch has no place for the pictures" in service.post("/v1/batches", json=batch).json()["detail"]


def test_submit_makes_one_job_of_all_files_and_saves_its_pictures(service, site, tmp_path):
    (photo := tmp_path / "a.png").write_bytes(PHOTOS[0])
    params = [word for name, value in DRAW.items() for word in ("--param", f"{name}={json.dumps(value)}")]
    arguments = [photo, json.dumps(IDS), "--text", "<image> and <image>", "--out", tmp_path / "new", *params]
    ended = site.command("submit", "generate", *arguments)
    expected = run(service, PHOTOS[0], {"image_ids": IDS}, prompt="<image> and <image>", **DRAW)
    assert ended.returncode == 0 and ended.stdout.startswith("generate: <image>"), ended.stderr
    assert json.loads(ended.stdout.partition("image_ids:")[2]) == expected["result"]["image_ids"][0]
    assert [file.read_bytes() for file in (tmp_path / "new").glob("*.png")] == fetched(service, expected)
