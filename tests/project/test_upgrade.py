"""What release 0.4.0 stored opens and goes on.

The JSON file is all that a service of commit 3385259 left in Redis and on disk, with the answers that it gave. Only its
folder, its receiver's address and one long run of padding have been replaced by names.
"""

import base64
import json
from pathlib import Path

import pytest
from PIL import Image
from standardwebhooks import Webhook

from tests.media.making import B_FRAMES, encoded
from tests.support.batches import Batches, counts, json_lines, manifest
from tests.support.inputs import RED
from tests.support.receivers import Receiver
from tests.support.servers import eventually

OPERATORS = {"Authorization": "Bearer the-operators-key"}
CENTURY = 100 * 365 * 86_400
EXACT, AUTO = tuple(range(3, 60, 6)), tuple(range(2, 60, 6))  # The frames taken from `greys`.


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def old(site, receiver):
    text = Path(__file__).with_name("written_by_0.4.0.json").read_text()
    text = text.replace("/SITE", str(site.folder)).replace("http://RECEIVER", receiver.url)
    old = json.loads(text.replace("PADDING", "x" * 66000))
    site.values.update(key="the-operators-key", allow=site.folder, allow_networks="127.0.0.1/32")
    site.values.update(retention_seconds=CENTURY, webhook_retry_seconds=CENTURY)
    redis = site.start_valkey().redis()
    write = {"string": redis.set, "zset": redis.zadd, "hash": lambda key, fields: redis.hset(key, mapping=fields)}
    write |= {
        "list": lambda key, values: redis.rpush(key, *values),
        "set": lambda key, values: redis.sadd(key, *values),
    }
    for key, stored in old["redis"].items():
        ((kind, value),) = stored.items()
        write[kind](key, value)
    for name, content in old["files"].items():
        (file := site.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content["text"].encode() if "text" in content else base64.b64decode(content["base64"]))
    return old


@pytest.fixture
def api(site, old):
    api = site.listen("api")
    api.headers["Authorization"] = f"Bearer {old['secrets']['shop']}"
    return api


def as_far_as(before, now):
    """`now` without the fields that have been added since."""
    return {name: as_far_as(value, now[name]) for name, value in before.items()} if isinstance(before, dict) else now


def test_every_record_reads_as_it_did(old, api):
    for path, before in old["answers"].items():
        assert as_far_as(before, api.get(path).json()) == before
    assert [job["id"] for job in api.get("/v1/jobs").json()["jobs"]] == old["listed"]
    assert api.post("/v1/jobs", **old["first"]["request"]).json()["id"] == old["first"]["id"]

    keys = api.get("/v1/keys", headers=OPERATORS).json()["keys"]
    assert [as_far_as(*pair) for pair in zip(old["keys"], keys, strict=True)] == old["keys"]
    assert api.get("/v1/jobs", headers={"Authorization": f"Bearer {old['secrets']['gone']}"}).status_code == 401
    assert api.delete("/v1/keys/shop", headers=OPERATORS).json()["revoked_at"]
    assert api.get("/v1/jobs").status_code == 401


def test_jobs_batches_and_webhooks_go_on(old, api, site, receiver):
    site.start("dispatcher")
    site.worker(api, "unstaffed")
    assert [api.finished({"id": id})["result"]["seen"] for id in old["unfinished"]] == [[[RED]], [[RED]], ["held"]]

    eventually(lambda: len(receiver.taken) == 2)
    verify = Webhook(old["answers"]["/v1/webhooks/secret"]["secret"]).verify
    events = sorted(verify(post.body, post.headers)["type"] for post in receiver.taken)
    assert events == ["batch.paused", "job.succeeded"]

    batches = Batches(api)
    assert batches.finished(batches.steer({"id": old["paused"]}, "resume"))["counts"] == counts(3)
    for id in old["listed"]:
        assert api.delete(f"/v1/jobs/{id}").status_code == 204
    assert {file.parent.name for file in (site.settings.data / "blobs").glob("*/*")} == {"uploads"}


def greys():
    """A frame's grey is four times its number. Every second one is a keyframe."""
    frames = [Image.new("RGB", (32, 32), (4 * number,) * 3) for number in range(60)]
    return encoded(frames=frames, options={"qp": "1", "x264-params": B_FRAMES}, gop_size=2)


def numbers(result):
    return tuple(round((grey + 0.5) / 4) for _, grey, _ in result["seen"][0])


def frames_seen(out):
    rows = [row for part in (out / "results").iterdir() for row in json_lines(part) if row["uri"].endswith(".mp4")]
    return {numbers(row) for row in rows}


def test_batches_go_on_with_the_defaults_that_they_began_with(old, api, site):
    source, done, batches = site.folder / "in", site.folder / "done", Batches(api)
    (source / "a.mp4").write_bytes(greys())
    site.start("dispatcher")
    site.worker(api, "unstaffed")
    site.worker(api, "echo")

    batches.finished(batches.steer({"id": old["paused"]}, "resume"))
    batches.finished(batches.steer({"id": manifest(done)["batch"]}, "retry"))
    assert frames_seen(site.folder / "paused") == frames_seen(done) == {EXACT}

    (source / "b.mp4").write_bytes(greys() + b"\0")
    request = {"task": "echo", "model": "echo", "format": "jsonl"}
    assert (batches.run(source, done, **request)["counts"], frames_seen(done)) == (counts(1, 0, 4), {EXACT})
    refusal = batches.post(source, done, **request, params={"sampling": "auto"}).json()
    assert "params.sampling 'exact', not 'auto'" in refusal["detail"]

    batches.run(source, done, **request, overwrite=True)
    assert frames_seen(done) == {AUTO}


@pytest.mark.slow
def test_a_job_that_a_batch_had_queued_keeps_its_defaults(old, api, site):
    """With no dispatcher, which could queue it anew."""
    item = next(key for key, stored in old["redis"].items() if "0000.png" in stored.get("hash", {}).get("spec", ""))
    (site.folder / "in" / "0000.png").write_bytes(greys())
    site.worker(api, "unstaffed")
    Batches(api).steer({"id": old["paused"]}, "resume")
    outcome = eventually(lambda: site.redis().hget(item, "outcome"))
    assert numbers(json.loads(outcome)["result"]) == EXACT
