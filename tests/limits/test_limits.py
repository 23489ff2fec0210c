"""Past each limit, a refusal that names it, from processes that have little memory and time to give it."""

import base64
import json

import msgpack
import pytest
from PIL import Image

from tests.limits.capped import Capped
from tests.limits.making import BOMBS, QUARTERS, long_video
from tests.support.inputs import GREEN, RED, encoded, picture

MIB = 2**20
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Capped(tmp_path_factory.mktemp("limits")) as site:
        yield site, site.serve("echo", "ranker")


@pytest.fixture
def api(service):
    site, api = service
    site.allow(megabytes=600, seconds=20)
    return api


@pytest.fixture(scope="module")
def four_hours():
    return long_video(240, rate=1)


def job(**fields):
    return json.dumps({"task": "echo", "inputs": [{"text": "a"}]} | fields).encode()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def stream(megabytes):
    """With no Content-Length."""
    return (b" " * MIB for _ in range(megabytes))


def classify(**params):
    return job(task="classify", inputs=[{"url": "data:,"}], params=params)


REQUESTS = {
    "body": ("/v1/jobs", lambda: stream(65), 413, str(64 * MIB)),
    "declared body": ("/v1/batches", lambda: stream(65), 413, str(64 * MIB)),
    "compat body": ("/compat/ranker/", lambda: stream(257), 413, str(256 * MIB)),
    "record": ("/v1/jobs", lambda: job(metadata={"a": "a" * MIB}), 413, str(MIB)),
    "depth": ("/v1/jobs", lambda: job(metadata={"a": nested(63)}), 413, "64 deep"),
    "depth past the parser's": ("/v1/jobs", lambda: b"[" * 100_000, 413, "64 deep"),
    "declared depth": ("/v1/search", lambda: b"[" * 100_000, 413, "64 deep"),
    "compat depth": ("/compat/ranker/generate", lambda: b"[" * 100_000, 413, "64 deep"),
    "values": ("/v1/jobs", lambda: b"[" + b"[]," * (20 * MIB) + b"0]", 413, f"{MIB} JSON values"),
    "msgpack depth": ("/compat/ranker/", lambda: msgpack.packb({"text": "a", "x": nested(64)}), 413, "64 deep"),
    "msgpack depth past the parser's": ("/compat/ranker/", lambda: b"\x91" * 100_000, 413, "64 deep"),
    "msgpack array": ("/compat/ranker/", lambda: b"\xdd\x02\0\0\0" + b"\x90" * (32 * MIB), 413, "16384"),
    "msgpack arrays": ("/compat/ranker/", lambda: b"\xdc\x10\0" + msgpack.packb([[]] * 4096) * 4096, 413, "16384"),
    "inputs": ("/v1/jobs", lambda: job(inputs=[{"text": "a"}] * 257), 422, "256"),
    "msgpack inputs": ("/compat/ranker/", lambda: msgpack.packb({"text": ["a"] * 257}), 413, "256"),
    "frames": ("/v1/jobs", lambda: job(params={"frames": 1025}), 422, "1024"),
    "ready-cut frames": ("/v1/jobs", lambda: job(inputs=[{"frames": ["data:,"] * 1025}]), 422, "1024"),
    "labels": ("/v1/jobs", lambda: classify(labels=list(map(str, range(4097)))), 422, "4096"),
    "prompts": ("/v1/jobs", lambda: classify(labels=["a" * 400_000], template="{}" * 200_000), 422, str(4 * MIB)),
}


@pytest.mark.parametrize(("path", "body", "status", "limit"), REQUESTS.values(), ids=REQUESTS)
def test_a_request_past_a_limit(api, path, body, status, limit):
    reply = api.post(path, content=body(), headers=JSON)
    assert (reply.status_code, limit in reply.text) == (status, True), reply.text[:300]


def test_a_form_of_too_many_fields(api):
    for form in ({"content": b"a&" * (30 * MIB), "headers": FORM}, {"files": [("text", (None, "a"))] * 4097}):
        reply = api.post("/v1/jobs", **form)
        assert (reply.status_code, reply.json()["detail"]) == (413, "a form may have 4096 fields")


def test_the_deepest_metadata_comes_back(api):
    assert api.run("a", metadata={"a": nested(63)})["metadata"] == {"a": nested(63)}


def test_a_data_address_of_nothing_but_escapes(api):
    text = picture(GREEN, (2000, 2000), "BMP").hex("%")
    accepted = api.post("/v1/jobs", content=job(inputs=[{"url": f"data:,%{text}"}])).json()
    assert api.finished(accepted)["result"]["seen"] == [[GREEN]]


def test_a_data_address_of_mostly_spaces(api):
    text = base64.b64encode(picture().ljust(999, b"\0")).decode() + " AAAA" * (10 * MIB)
    accepted = api.post("/v1/jobs", content=job(inputs=[{"url": f"data:;base64,{text}"}])).json()
    assert api.finished(accepted)["result"]["seen"] == [[RED]]


@pytest.mark.parametrize(("make", "limit"), BOMBS.values(), ids=BOMBS)
def test_a_bomb_is_refused_from_its_header(api, make, limit):
    ended = api.run(make())
    assert (ended["error"]["code"], ended["attempts"]) == ("too_large", 1)
    assert limit in ended["error"]["message"]


def test_a_200_megapixel_photo(api):
    ended = api.run(encoded(Image.new("RGB", (16320, 12240), (0, 128, 255)), "JPEG"))
    assert ended["result"]["seen"] == [[pytest.approx([0, 128, 255], abs=2)]]


def test_a_four_hour_video(api, four_hours):
    ended = api.run(four_hours, params={"frames": 1, "segment_seconds": 60})
    assert ended["media"][0]["duration"] == 4 * 3600
    seen = [segment["seen"][0][0] for segment in ended["result"]["segments"]]
    assert seen == [pytest.approx(colour, abs=3) for colour in QUARTERS for _ in range(60)]


@pytest.mark.parametrize(
    ("copies", "task", "params", "limit"),
    [
        (1, "echo", {"segment_seconds": 0.5}, "20000"),
        (1, "echo", {"segment_seconds": 1, "frames": 70}, "1000000 frames"),
        (2, "echo", {"frames": 513}, "1024 frames"),
        (1, "classify", {"segment_seconds": 10, "frames": 1, "labels": list(map(str, range(4096)))}, str(256 * MIB)),
    ],
    ids=["segments", "segments times frames", "inputs times frames", "segments times labels"],
)
def test_a_job_past_a_limit(api, four_hours, copies, task, params, limit):
    ended = api.run(*[four_hours] * copies, task=task, params=params)
    assert (ended["error"]["code"], ended["attempts"]) == ("too_large", 1)
    assert limit in ended["error"]["message"]
