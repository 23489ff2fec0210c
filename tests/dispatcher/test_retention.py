"""What goes, when, and what must stay."""

import os
import random
import threading

import pytest

from framequeue.dispatcher.retention import Retention
from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.state import archive
from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from framequeue.state.jobs import page as page_of_jobs
from framequeue.tasks.queue import Queue
from tests.support.batches import Batches, fill
from tests.support.inputs import RED, picture
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.state import Records

OUTCOME = b'{"result":{"n":"%s"},"media":[]}'


def files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def upload(api):
    made = api.post("/v1/uploads").json()
    api.put(made["upload_url"], content=picture()).raise_for_status()
    return made["url"]


def end(site, ids, key="operator"):
    records = Records(site.settings)
    records.submit([NewJob(id, "echo", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", key) for id in ids])
    records.commit([Outcome(x, "succeeded", OUTCOME % x.id.encode()) for x in records.claim("m", len(ids), 2).claims])


def archive_all(queue):
    while queue.archive.make_room(1):
        pass


def listed(queue, key, limit, status=""):
    ids, after = [], ""
    while True:
        wanted = (key, after, limit, {"status": status} if status else {})
        page = queue.archive.complete_page(queue.state.run(page_of_jobs(*wanted)), *wanted)
        ids += [record.id for record in page.records]
        if not (after := page.next):
            return ids


def test_everything_goes_but_what_is_still_needed(site, tmp_path):
    site.values.update(retention_seconds=3, result_bytes=1, allow=tmp_path, allow_networks="127.0.0.1/32")
    api, store = site.start_valkey().listen("api"), site.settings.data / "blobs"
    site.worker(api)
    fill(tmp_path / "in", 2)
    with Receiver(lambda post: 500) as receiver:
        needed, used, _abandoned = (upload(api) for _ in range(3))
        queued = api.submit({"url": needed}, picture(), model="unstaffed")
        hooked = api.run(picture(), webhook=receiver.url)
        finished = api.run({"url": used}, picture(), params={"padding": 100_000})
        batch = Batches(api).start(tmp_path / "in", tmp_path / "out", task="echo")
        users = {"uploads/holiday.jpg", "uploads/9e107d9d372bb6826bd81d3542a419d6", "results/part-1.parquet"}
        partial = f"inputs/.{new_id()}.0.0badf00d.partial"
        for name in (*users, partial, f"inputs/{new_id()}.0", f"results/{finished['id']}.{'0' * 16}.json"):
            (store / name).write_bytes(b"x")
        os.utime(store / partial, (0, 0))
        site.start("dispatcher")

        kept = users | {f"uploads/{needed[9:]}", f"inputs/{queued['id']}.0", f"inputs/{hooked['id']}.0"}
        eventually(lambda: {name for name in files(store) if not name.startswith("archive/")} == kept)
        eventually(lambda: api.get(f"/v1/batches/{batch['id']}").status_code == 404)
        assert (api.get(f"/v1/jobs/{finished['id']}").status_code, api.job(hooked)) == (404, hooked)
        receiver.answer = lambda post: 204
        api.post("/v1/webhooks/deliveries/replay?since=2000-01-01T00:00Z")
        assert receiver.about(hooked).event["data"] == hooked
    site.worker(api, "unstaffed")
    eventually(lambda: files(store) == users)
    assert (tmp_path / "out" / "manifest.json").exists()
    assert site.redis().hget("fq:outcomes", "unstaffed succeeded ") == "1"
    lasting = [name for name in site.redis().keys("fq:*") if site.redis().ttl(name) == -1]
    left = [name for name in lasting if any(x["id"] in name for x in (queued, hooked, finished, batch))]
    assert (left, site.redis().get("fq:ended:bytes"), site.redis().zcard("fq:packs")) == ([], "0", 0)


def test_archived_jobs_read_the_same(site):
    api = site.start_valkey().listen("api")
    site.worker(api)
    sent = {"json": {"task": "echo", "inputs": [{"text": "é"}]}, "headers": {"Idempotency-Key": "k"}}
    jobs = [
        api.finished(api.post("/v1/jobs", **sent).json()),
        api.run(picture(), params={"padding": 100_000}),
        api.run(b"bad"),
    ]
    page = api.get("/v1/jobs").json()
    archive_all(Queue(site.settings))
    assert site.redis().keys("fq:job:*") == []
    assert ([api.job(job) for job in jobs], api.get("/v1/jobs").json()) == (jobs, page)
    assert (jobs[1]["result"]["seen"], api.post("/v1/jobs", **sent).json()) == ([[RED]], jobs[0])
    assert api.post(f"/v1/jobs/{jobs[2]['id']}/cancel").json() == jobs[2]

    assert api.delete(f"/v1/jobs/{jobs[0]['id']}").status_code == 204
    assert [api.job(job) for job in jobs[1:]] == jobs[1:]
    assert [api.delete(f"/v1/jobs/{job['id']}").status_code for job in jobs] == [404, 204, 204]
    assert files(site.settings.data / "blobs") == set()
    assert api.post("/v1/jobs", **sent).json()["id"] != jobs[0]["id"]


def test_pages_hold_each_job_once_wherever_it_is(site, monkeypatch):
    monkeypatch.setattr(archive, "PACK_JOBS", 7)
    queue, chance = Queue(site.start_valkey().settings), random.Random(5)
    ids = [f"{(2**50 + number * 400_000):014x}{number:018x}" for number in range(400)]
    # Most end in their turn, and some much later.
    order = sorted(ids, key=lambda id: ids.index(id) + (chance.randrange(300) if chance.random() < 0.2 else 0))
    for number, id in enumerate(order):
        end(site, [id], "ann" if int(id, 16) % 4 == 0 else "operator")
        if number == 330:
            archive_all(queue)
    for limit in (1, 13, 1000):
        assert listed(queue, "operator", limit) == [id for id in reversed(ids) if int(id, 16) % 4]
    assert (listed(queue, "ann", 9, "succeeded"), listed(queue, "ann", 9, "failed")) == (ids[::4][::-1], [])
    assert all(queue.archive.find("ann", id).outcome == OUTCOME % id.encode() for id in ids[::4])
    assert not any(queue.archive.find("operator", id) for id in ids[::4])


@pytest.mark.parametrize("kind", ["minio", "seaweedfs"])
def test_old_files_in_s3(site, servers, kind):
    server = servers[kind]
    site.values.update(storage_url=f"s3://pictures/{new_id()}", s3_endpoint_url=server.url, s3_region="us-east-1")
    site.values.update(s3_access_key=server.access_key, s3_secret_key=server.secret_key, retention_seconds=0.5)
    queue, stop = Queue(site.start_valkey().settings), threading.Event()
    end(site, [id := new_id()])
    archive_all(queue)
    for name in ("uploads/holiday.jpg", f"uploads/{new_id()}", f"inputs/{new_id()}.0"):
        queue.blobs.put(name, b"x")
    threading.Thread(target=Retention(site.settings, queue, stop).remove_files, daemon=True).start()
    try:
        eventually(lambda: len(server.keys(site.values["storage_url"][14:])) == 2)
    finally:
        stop.set()
    assert queue.blobs.exists("uploads/holiday.jpg")
    assert Queue(site.settings).archive.find("operator", id).status == "succeeded"


def test_nothing_is_lost_or_forgotten_while_the_store_is_an_empty_mount_point(site, caplog):
    api, redis, store = site.start_valkey().listen("api"), site.redis(), site.settings.data / "blobs"
    upload(api)
    packed, plain, deleted = jobs = [api.submit(picture()) for _ in range(3)]
    api.post(f"/v1/jobs/{packed['id']}/cancel")
    archive_all(Queue(site.settings))
    api.post(f"/v1/jobs/{plain['id']}/cancel")
    before, counted = files(store), redis.hgetall("fq:stored")
    redis.zadd("fq:reservations:due", {name: 0 for name in before if name.startswith("uploads/")})

    store.rename(away := store.with_name("away"))
    store.mkdir()
    assert api.delete(f"/v1/jobs/{deleted['id']}").status_code == 204
    with pytest.raises(JobError, match="storage folder"):
        archive_all(Queue(site.settings))
    site.values.update(retention_seconds=0.1, lease_seconds=0.2)
    retention = Retention(site.settings, Queue(site.settings), stop := threading.Event())
    for chore in (retention.expire_records, retention.remove_files):
        threading.Thread(target=chore, daemon=True).start()
    try:
        eventually(lambda: caplog.text.count("retention will try again") >= 6)
        assert (list(store.iterdir()), files(away), redis.hgetall("fq:stored")) == ([], before, counted)
        assert (len(redis.keys("fq:job:*")), redis.zcard("fq:packs"), redis.keys("fq:uses:*")) == (2, 1, [])
        away.rename(store)
        eventually(lambda: not files(store) and redis.hvals("fq:stored") == ["0"])
    finally:
        stop.set()
    assert {api.get(f"/v1/jobs/{job['id']}").status_code for job in jobs} == {404}


def test_a_newer_record_is_refused(site):
    queue = Queue(site.start_valkey().settings)
    end(site, [id := new_id()])
    site.redis().hset(f"fq:job:{id}", "v", 2)
    with pytest.raises(JobError, match="newer framequeue"):
        queue.archive.find("operator", id)
