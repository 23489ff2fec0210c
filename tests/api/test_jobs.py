"""Jobs over HTTP, through a real worker."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from framequeue.schema.job import Job
from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.servers import eventually

WAIT = {"Prefer": "wait=60"}
TEXT_JOB = {"task": "echo", "inputs": [{"text": "a"}]}


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def stored(site, area="inputs"):
    return set((site.settings.data / "blobs" / area).iterdir())


def test_submit_then_poll(api):
    metadata = {"order": 7, "big": 2**70, "note": "<b>é</b>", "nothing": None}
    reply = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": data_url(picture())}], "metadata": metadata})
    assert reply.status_code == 202
    job = eventually(lambda: (job := api.get(reply.headers["Location"]).json())["finished_at"] and job)
    assert set(job) == set(Job.model_fields)
    assert Job.model_validate(job).status == "succeeded"
    assert (job["result"]["seen"], job["metadata"], job["attempts"]) == ([[RED]], metadata, 1)
    assert job["media"] == [{"kind": "image", "width": 64, "height": 48, "duration": None, "frame_times": None}]
    assert set(job["timings"]) == {"queue", "fetch", "decode", "model", "total"}


def test_files_that_are_decoded_side_by_side_keep_their_order(api):
    # Every third is slow, so those after it end first.
    colours = [[number, 0, 9] for number in range(25)]
    files = [picture(colour, (8, 8) if colour[0] % 3 else (1500, 1500)) for colour in colours]
    assert api.run(*files)["result"]["seen"] == [[colour] for colour in colours]
    cut_up = {"frames": [f"data:;base64,{base64.b64encode(file).decode()}" for file in files]}
    assert api.run("a", cut_up, files[1])["result"]["seen"] == ["a", colours, [colours[1]]]


def test_of_several_bad_files_the_first_is_named(api):
    failed = api.run(picture(), picture(size=(1500, 1500))[:-200], b"", picture())
    assert failed["error"]["message"].startswith("input 1: ")


def test_an_idempotency_key_has_a_limit(api):
    job = {"task": "echo", "inputs": [{"text": "a"}]}
    fits, too_long = (api.post("/v1/jobs", json=job, headers={"Idempotency-Key": "k" * n}) for n in (255, 256))
    assert (fits.status_code, too_long.status_code) == (202, 422) and "255" in too_long.json()["detail"]


def test_a_form_keeps_its_inputs_in_order(api):
    job = api.run(picture(RED), "words", {"url": data_url(picture(GREEN))}, picture(BLUE))
    assert job["result"]["seen"] == [[RED], "words", [GREEN], [BLUE]]


@pytest.mark.parametrize(
    "request_",
    [
        {"data": {"task": "echo", "text": "é &", "model": ""}},
        {"content": '\ufeff{"task":"echo","inputs":[{"text":"é &"}]}\r\n'.encode()},
        {"content": '{"task":"echo","inputs":[{"text":"é &"}]}', "type": "application/x-www-form-urlencoded"},
    ],
)
def test_bodies_as_tools_send_them(api, request_):
    request_ = dict(request_)
    headers = WAIT | ({"Content-Type": request_.pop("type")} if "type" in request_ else {})
    reply = api.post("/v1/jobs", headers=headers, **request_)
    assert (reply.status_code, reply.json()["result"]["seen"]) == (200, ["é &"])


def test_wrapped_and_unpadded_base64(api):
    url = "data:;base64," + base64.encodebytes(picture(GREEN) + b"x").decode().rstrip("=\n")
    assert api.run({"url": url})["result"]["seen"] == [[GREEN]]


def test_a_waiting_request_is_woken_and_does_not_poll(api, gate, shared_site):
    job = gate.hold(api)
    with shared_site.redis() as redis, ThreadPoolExecutor() as pool:
        redis.config_resetstat()
        assert api.job(job, wait=1)["status"] == "running"
        assert redis.info("commandstats")["cmdstat_hgetall"]["calls"] <= 2
        waiting = pool.submit(api.job, job, wait=600)
        eventually(lambda: redis.info("commandstats")["cmdstat_hgetall"]["calls"] >= 3)
        gate.open()
        assert waiting.result(60)["status"] == "succeeded"


def test_a_job_with_no_worker_waits_and_says_why(api):
    job = api.submit("a", model="unstaffed", wait=1)
    assert job["status"] == "queued"
    assert "no worker is running unstaffed" in job["waiting"]


def test_ttl_expires_a_job_with_no_worker(api):
    job = api.run("a", model="unstaffed", ttl=0.05)
    assert (job["status"], job["error"]["code"]) == ("expired", "expired")


def test_cancel_a_running_job(api, gate):
    job = gate.hold(api)
    assert api.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "canceled"
    gate.open()
    after = api.run("after")
    assert (api.job(job)["status"], api.job(job)["result"]) == ("canceled", None)
    assert api.post(f"/v1/jobs/{after['id']}/cancel").json()["status"] == "succeeded"


def test_a_large_result_goes_to_the_store_and_delete_removes_everything(api, shared_site):
    before = stored(shared_site) | stored(shared_site, "results")
    job = api.run(picture(), params={"padding": 200_000})
    assert job["result"]["padding"] == "x" * 200_000
    assert len((stored(shared_site) | stored(shared_site, "results")) - before) == 2
    assert api.delete(f"/v1/jobs/{job['id']}").status_code == 204
    assert stored(shared_site) | stored(shared_site, "results") == before
    for method, tail in (("GET", ""), ("DELETE", ""), ("POST", "/cancel")):
        assert api.request(method, f"/v1/jobs/{job['id']}{tail}").status_code == 404


def test_list_pages_and_filters(api):
    ids = [api.submit("a", task="nothing")["id"] for _ in range(5)]
    api.post(f"/v1/jobs/{ids[2]}/cancel")
    pages, after = [], ""
    while after is not None:
        page = api.get("/v1/jobs", params={"task": "nothing", "status": "queued", "limit": 3, "after": after}).json()
        pages.append([job["id"] for job in page["jobs"]])
        after = page["next"]
    assert pages == [[ids[4], ids[3], ids[1]], [ids[0]]]
    assert [job["id"] for job in api.get("/v1/jobs", params={"limit": 2}).json()["jobs"]] == [ids[4], ids[3]]


def test_idempotency_key(api, shared_site):
    def post(content):
        return api.post("/v1/jobs", data={"task": "echo"}, files={"file": content}, headers={"Idempotency-Key": "k1"})

    before = stored(shared_site)
    with ThreadPoolExecutor(8) as pool:
        assert len({reply.json()["id"] for reply in pool.map(post, [picture()] * 8)}) == 1
    other = post(picture(BLUE))
    assert (other.status_code, other.json()["code"]) == (422, "idempotency_key_reused")
    assert len(stored(shared_site) - before) == 1


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"task": "paint"}, 422, "there is no task 'paint'"),
        ({"model": "gpt"}, 422, "there is no model 'gpt'"),
        ({"model": "siglip-base"}, 422, "siglip-base cannot echo"),
        ({"inputs": []}, 422, "inputs"),
        ({"inputs": [{"text": "a", "url": "b"}]}, 422, "exactly one"),
        ({"inputs": [{"url": "ftp://host/a"}]}, 422, "starts with s3:"),
        ({"inputs": [{"url": "stored://inputs/other"}]}, 422, "starts with s3:"),
        ({"inputs": [{"url": "s3://bucket"}]}, 422, "s3://BUCKET/KEY"),
        ({"inputs": [{"url": "data:image/png;base64,@@"}]}, 422, "not base64"),
        ({"inputs": [{"url": "upload://../inputs/x"}]}, 422, "nothing has been uploaded"),
        ({"inputs": [{"text": "a" * 2**20}]}, 413, "1048576 bytes"),
        ({"params": {"frame": 3}}, 422, "params.frame: unknown field"),
        ({"params": {"frames": 0}}, 422, "params.frames"),
        ({"params": {"start": 5, "end": 2}}, 422, "must be after start"),
        ({"params": {"segment_seconds": 1}, "inputs": [{"text": "a"}] * 2}, 422, "takes one input"),
        ({"params": {"segments": "shots"}, "inputs": [{"text": "a"}] * 2}, 422, "segments takes one input"),
        ({"params": {"fps": 1, "frames": 2}}, 422, "either frames or fps"),
        ({"params": {"fps": 0}}, 422, "params.fps"),
        ({"params": {"fps": 1}, "inputs": [{"frames": ["data:,"]}]}, 422, "need times"),
        ({"priority": "urgent"}, 422, "priority"),
        ({"ttl": -1}, 422, "ttl"),
        ({"task": "classify"}, 422, "params.labels: Field required"),
        ({"task": "classify", "params": {"labels": ["a"]}}, 422, "input 0 is text"),
        ({"task": "classify", "params": {"labels": ["a", "a"]}}, 422, "there twice"),
        ({"task": "classify", "params": {"labels": ["a"], "template": "x"}}, 422, "needs {}"),
    ],
)
def test_refusals_name_the_cause(api, change, status, cause):
    reply = api.post("/v1/jobs", json=TEXT_JOB | change)
    assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/problem+json")
    assert reply.json()["status"] == status
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe", b'{"task":"\\ud800"}', b'{"ttl":NaN}'])
def test_malformed_json(api, body):
    reply = api.post("/v1/jobs", content=body)
    assert (reply.status_code, reply.json()["code"]) == (400, "malformed_request")


def test_framework_errors_are_problem_documents_too(api):
    for reply, status in ((api.get("/nowhere"), 404), (api.put("/v1/jobs"), 405), (api.get("/v1/jobs?limit=0"), 422)):
        assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/problem+json")


def test_a_refused_form_leaves_no_file(api, shared_site):
    before = stored(shared_site)
    assert api.post("/v1/jobs", data={"task": "paint"}, files={"file": picture()}).status_code == 422
    assert api.post("/v1/jobs", data={"task": "echo"}, files={"file": bytes(30_000_001)}).status_code == 413
    whole = api.build_request("POST", "/v1/jobs", data={"task": "echo"}, files={"file": bytes(3_000_000)})
    cut = api.post("/v1/jobs", content=whole.read()[:-100], headers={"Content-Type": whole.headers["Content-Type"]})
    assert "closing boundary" in cut.json()["detail"]
    assert stored(shared_site) == before


def test_video_sampling_and_segments(api):
    job = api.run(video([RED, RED, GREEN, GREEN, BLUE]), params={"frames": 2, "segment_seconds": 2})
    assert job["media"] == [{"kind": "video", "width": 64, "height": 48, "duration": 5, "frame_times": [1, 3]}]
    assert job["result"]["seen"] == [[RED, GREEN]]
    segments = [(x["start"], x["end"], x["frame_times"], x["seen"][0]) for x in job["result"]["segments"]]
    assert segments == [(0, 2, [0, 1], [RED] * 2), (2, 4, [2, 3], [GREEN] * 2), (4, 5, [4, 4], [BLUE] * 2)]


def test_shots_and_a_frame_rate(api):
    clip = video([RED] * 3 + [GREEN] + [BLUE] * 2)

    def segments(**params):
        found = api.run(clip, params={"segments": "shots", **params})["result"]["segments"]
        return [(x["start"], x["end"], x["seen"][0]) for x in found]

    assert segments(frames=1) == [(0, 3, [RED]), (3, 4, [GREEN]), (4, 6, [BLUE])]
    assert segments(fps=1, segment_seconds=2, end=5) == [
        (0, 2, [RED] * 2),
        (2, 3, [RED]),
        (3, 4, [GREEN]),
        (4, 5, [BLUE]),
    ]
    assert segments(fps=0.01, start=4) == [(4, 6, [BLUE])]
    assert "segments" not in api.run(picture(), params={"segments": "shots", "fps": 2})["result"]
    assert api.run(clip, params={"fps": 0.5})["media"][0]["frame_times"] == [1, 3, 5]
    assert "the limit is 1024 frames" in api.run(clip, params={"fps": 200})["error"]["message"]
    assert len(segments(fps=200)) == 3


def test_a_window_of_a_video(api):
    clip = video([RED, GREEN, BLUE, RED])
    assert api.run(clip, params={"frames": 2, "start": 1, "end": 3})["result"]["seen"] == [[GREEN, BLUE]]
    assert api.run(clip, params={"start": 9})["error"]["code"] == "invalid_range"


def test_many_segments(api):
    greys = [[n, n, n] for n in range(200)]
    job = api.run(video(greys), params={"frames": 1, "segment_seconds": 1})
    assert [x["seen"][0][0] for x in job["result"]["segments"]] == greys


def test_ready_cut_frames(api):
    frames = {"frames": [data_url(picture(colour)) for colour in (RED, GREEN, BLUE)]}
    job = api.run(frames)
    assert (job["result"]["seen"], job["media"][0]["kind"]) == ([[RED, GREEN, BLUE]], "video")
    assert api.run(frames, params={"frames": 2})["result"]["seen"] == [[RED, BLUE]]
    assert "frame 0: this is a video" in api.run({"frames": [data_url(video([RED]))]})["error"]["message"]


def test_presigned_upload_to_a_folder(api):
    upload, again = (api.post("/v1/uploads", headers={"Idempotency-Key": "u1"}).json() for _ in range(2))
    assert upload["url"] == again["url"]
    job = {"task": "echo", "inputs": [{"url": upload["url"]}]}
    assert api.post("/v1/jobs", json=job).json()["code"] == "input_not_found"
    assert api.put(upload["upload_url"] + "x", content=picture()).status_code == 403
    assert api.put(upload["upload_url"], content=picture(BLUE)).status_code == 204
    assert api.run({"url": upload["url"]})["result"]["seen"] == [[BLUE]]


def test_models_and_metrics_show_the_worker(api):
    api.run("a")
    (worker,) = eventually(lambda: [x for x in api.workers("echo") if x["items"].get("text")])
    assert (worker["state"], worker["facts"]["image_size"]) == ("ready", [32, 16])
    assert f'framequeue_items_total{{modality="text",model="echo",worker={json.dumps(worker["id"])}}}' in (
        api.get("/metrics").text
    )
