"""Pausing, sharing and forecasting."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.batches import colour, colours, counts, fill, json_lines, lines, manifest, rows
from tests.support.inputs import picture, video, web_server
from tests.support.servers import eventually


def events(batch):
    return [event["type"] for event in batch["events"]]


def test_pause_saves_what_is_done_and_resume_does_the_rest(batches, source, out, log):
    expected = fill(source, 60)
    batch = batches.start(source, out, params={"seconds": 0.03, "log": str(log)})
    eventually(lambda: len(lines(log)) > 12)
    paused = batches.steer(batch, "pause")
    assert (paused["status"], manifest(out)["status"]) == ("paused", "paused")
    assert 0 < len(colours(out)) == paused["counts"]["succeeded"] == 60 - paused["pending"] < 60
    assert batches.post(source, out, params=batch["params"], prune=True).json()["code"] == "output_busy"
    assert batches.api.post(f"/v1/batches/{batch['id']}/retry").status_code == 409

    batches.steer(batch, "resume")
    batch = batches.finished(batch)
    assert (batch["counts"], colours(out), len(lines(log))) == (counts(60), expected, 60)
    assert events(batch) == ["batch.paused", "batch.resumed", "batch.succeeded"]


def test_cancel_frees_the_output_and_retry_goes_on(batches, source, out, log):
    expected = fill(source, 40)
    (source / "mended.png").touch()
    batch = batches.start(source, out, params={"seconds": 0.03, "log": str(log)}, overwrite=True)
    eventually(lambda: len(lines(log)) > 8)
    assert batches.post(source, out, params=batch["params"], overwrite=True).json()["code"] == "output_busy"
    canceled = batches.steer(batch, "cancel")
    assert (canceled["status"], manifest(out)["status"], bool(canceled["finished_at"])) == ("canceled",) * 2 + (True,)
    assert len(colours(out)) == canceled["counts"]["succeeded"] < 40
    assert batches.api.post(f"/v1/batches/{batch['id']}/resume").status_code == 409

    batches.steer(batch, "retry")
    assert batches.finished(batch)["counts"] == counts(40, 1)
    (source / "mended.png").write_bytes(picture(colour(99)))
    log.unlink()
    batches.steer(batch, "retry")
    assert (batches.finished(batch)["counts"], len(lines(log))) == (counts(41), 1)
    assert (len(colours(out)), json_lines(out / "errors.jsonl")) == (len(expected) + 1, [])


def test_an_idempotency_key_gives_the_first_batch(batches, source, out):
    fill(source, 1)
    key = {"Idempotency-Key": str(out)}
    first = batches.start(source, out, headers=key)
    assert batches.start(source, out, headers=key)["id"] == first["id"]
    assert batches.post(source, out, headers=key, prune=True).json()["code"] == "idempotency_key_reused"
    batches.finished(first)
    second = batches.run(source, out)
    page = batches.api.get("/v1/batches", params={"limit": 1}).json()
    after = batches.api.get("/v1/batches", params={"after": page["next"]}).json()
    assert [page["batches"][0]["id"], after["batches"][0]["id"]] == [second["id"], first["id"]]


def test_callers_stay_within_the_allowed_folders(batches, source, out, tmp_path_factory):
    fill(source, 1)
    outside = tmp_path_factory.getbasetemp().parent / "elsewhere"
    for places in ((outside, out), (source, outside), (f"{source.as_uri()}/../../../elsewhere", out)):
        assert batches.post(*places, headers={"Framequeue-Owner": ""}).status_code == 403
    assert batches.post(f"owned:{source.as_uri()}", out).status_code == 422
    assert batches.api.post("/v1/search", json={"out": outside.as_uri(), "query": {"text": "a"}}).status_code == 403
    assert not outside.exists()


def test_a_server_that_starts_refusing_pauses_the_batch(batches, source, out):
    served, limit = set(), [20]

    def answer(request):
        if request.path in served or len(served) < limit[0]:
            served.add(request.path)
            return 200, {"ETag": "1"}, picture()
        return 403, {}, b""

    with web_server(answer) as port:
        (listed := source / "list.txt").write_text("".join(f"http://127.0.0.1:{port}/{n}.png\n" for n in range(200)))
        batch = batches.until(batches.start(listed, out), lambda now: now["status"] == "paused")
        assert (batch["error"]["code"], "403 Forbidden" in batch["error"]["message"]) == ("input_refused", True)
        assert batches.steer(batch, "pause")["counts"]["failed"] < 100
        limit[0] = 200
        assert batches.start(listed, out)["id"] == batch["id"]
        assert batches.finished(batch)["counts"] == counts(200)


def test_bad_files_pause_a_batch_once_and_only_if_they_are_nearly_all_of_it(batches, source, out):
    for number in range(150):
        (source / f"{number}.jpg").touch()
    batch = batches.until(batches.start(source, out), lambda now: now["status"] == "paused")
    assert batch["error"]["code"] == "empty_file"
    batches.steer(batch, "resume")
    assert batches.finished(batch)["counts"] == counts(0, 150)
    assert batches.run(source, out)["counts"] == counts(0, 150)


def test_an_output_that_cannot_be_written_pauses_the_batch(batches, source, out):
    expected = fill(source, 30)
    out.mkdir()
    (out / "results").symlink_to("/dev/full")
    batch = batches.until(batches.start(source, out), lambda now: now["status"] == "paused")
    assert (batch["error"]["code"], str(out / "results") in batch["error"]["message"]) == ("output_failed", True)
    (out / "results").unlink()
    batches.steer(batch, "resume")
    assert (batches.finished(batch)["counts"], colours(out)) == (counts(30), expected)


def test_live_jobs_go_between_the_segments_of_videos_that_fill_the_worker(batches, source, out, log):
    for name in "abcdefgh":
        (source / f"{name}.mov").write_bytes(video([colour(n) for n in range(100)]))
    batch = batches.start(source, out, params={"segment_seconds": 1, "frames": 1, "seconds": 0.1, "log": str(log)})
    eventually(lambda: len(lines(log)) > 4)
    job = batches.api.submit(picture([7, 7, 7]), task="describe", params={"log": str(log)})
    batches.api.finished(job)
    assert batches.steer(batch, "cancel")["counts"] == counts()
    assert "7 7 7" in lines(log)


def test_a_pause_stops_a_long_video_and_costs_no_segment(batches, source, out, log):
    (source / "film.mov").write_bytes(video([colour(n) for n in range(40)]))
    batch = batches.start(source, out, params={"segment_seconds": 1, "frames": 1, "seconds": 0.04, "log": str(log)})
    eventually(lambda: len(lines(log)) > 3)
    batches.steer(batch, "pause")
    with batches.site.redis() as redis:
        eventually(lambda: not redis.zcard("fq:leases"))
    assert len(lines(log)) < 41
    batches.steer(batch, "resume")
    batches.finished(batch)
    assert ([row["colour"] for row in rows(out)], len(lines(log))) == ([colour(n) for n in range(40)], 41)


def test_a_deadline_that_cannot_be_met_is_raised_with_the_workers_it_needs(batches, source, out):
    fill(source, 400)
    deadline = datetime.now(UTC) + timedelta(seconds=60)
    batch = batches.start(source, out, params={"seconds": 0.5}, finish_by=deadline.isoformat())
    batch = batches.until(batch, lambda now: now["at_risk"])
    assert (events(batch), batch["workers"]) == (["batch.at_risk"], 1)
    assert datetime.fromisoformat(batch["expected_finish"]) > deadline
    assert batch["workers_needed"] >= 4  # The model alone needs 200 seconds.
    batches.steer(batch, "cancel")


def test_a_dry_run_counts_and_times_and_writes_nothing(batches, source, out, log):
    fill(source, 100)
    size = sum(path.stat().st_size for path in source.iterdir())
    batch = batches.run(source, out, dry_run=True, params={"seconds": 0.02, "log": str(log)})
    assert (batch["pending"], batch["bytes"], len(lines(log)), out.exists()) == (100, size, 32, False)
    assert batch["seconds_left"] == pytest.approx(100 / batch["rate"])
    assert batch["seconds_left"] >= 2


def test_a_batch_says_what_it_waits_for(batches, source, out):
    fill(source, 1)
    batch = batches.start(source, out, model="unstaffed")
    batches.until(batch, lambda now: "no worker is running unstaffed" in (now["waiting"] or ""))
    batches.steer(batch, "cancel")


def test_a_batch_waits_for_the_hardware_that_it_asks_for(batches, source, out):
    expected = fill(source, 3)
    batch = batches.until(batches.start(source, out, hardware="cuda"), lambda now: "on cuda" in (now["waiting"] or ""))
    assert (batch["hardware"], batch["workers"]) == ("cuda", 0)
    assert batches.run(source, out.with_name("other"), hardware="cpu")["counts"] == counts(3)
    assert colours(out.with_name("other")) == expected

    def queued():
        (model,) = (x for x in batches.api.get("/v1/models").json()["models"] if x["name"] == "colours")
        return {x["hardware"]: x["queued"] for x in model["queues"]}["cuda"]

    assert (queued(), batches.steer(batch, "pause")["counts"], queued()) == (3, counts(), 0)
    assert batches.steer(batch, "cancel")["status"] == "canceled"
