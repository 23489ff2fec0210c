"""Batches while their processes are killed and frozen, and on real S3 servers."""

import io
import json
import os
import signal
import time
from contextlib import closing

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from framequeue.inputs.locations import open_location
from framequeue.inputs.sources import Sources
from framequeue.sandbox.remote_file import DecoderFile, readable
from framequeue.storage.blobs import Blobs
from framequeue.storage.driver import ABSENT, FileChanged
from framequeue.storage.ranges import RangedFile
from framequeue.workers.checkpoints import CUTS
from tests.dispatcher.batches.conftest import SMALL, start_fleet
from tests.support.batches import Batches, colour, colours, counts, fill, lines, manifest, rows
from tests.support.inputs import BLUE, GREEN, MEDIA, RED, picture, video
from tests.support.servers import Site, eventually


def on(server):
    return {"s3_endpoint_url": server.url, "s3_access_key": server.access_key, "s3_secret_key": server.secret_key}


@pytest.fixture(scope="module")
def s3(servers, tmp_path_factory):
    """A fleet whose users' buckets are on MinIO."""
    settings = SMALL | on(servers["minio"]) | {"ranged_read_bytes": 2**20}
    with Site(tmp_path_factory.mktemp("fleet"), **settings).start_valkey() as site:
        batches = start_fleet(site)
        batches.server = servers["minio"]
        yield batches


def sources_of(site):
    return Sources(site.settings, Blobs(site.settings))


def put(server, key, body):
    server.client.put_object(Bucket="pictures", Key=key, Body=body)


def get(server, key):
    return server.client.get_object(Bucket="pictures", Key=key)["Body"].read()


def outcomes(server, prefix):
    """The rows and the errors, from whatever files are there."""
    parts = [pyarrow.parquet.read_table(io.BytesIO(get(server, key))) for key in server.keys(f"{prefix}/results/")]
    errors = [json.loads(line) for line in get(server, f"{prefix}/errors.jsonl").splitlines()]
    return [row for part in parts for row in part.to_pylist()], errors


@pytest.mark.skipif(not MEDIA.exists(), reason="the corpus is absent")
@pytest.mark.slow
def test_every_input_has_one_outcome_whatever_is_killed(servers, own_site, log):
    server = servers["seaweedfs"]
    folders = ("real/photos", "real/videos", "awkward/images", "awkward/videos")
    files = {f"corpus/{folder}/{path.name}": path for folder in folders for path in (MEDIA / folder).iterdir()}
    for key, path in files.items():
        put(server, key, path.read_bytes())
    for key in ("corpus/._cat.jpg", "corpus/.DS_Store", "corpus/labels.json"):
        put(server, key, b"x")
    own_site.values |= on(server)
    batches = start_fleet(own_site.start_valkey())
    request = {
        "source": "s3://pictures/corpus",
        "out": "s3://pictures/done",
        "params": {"frames": 2, "log": str(log), "seconds": 0.02},
    }
    batch = batches.start(**request)

    def kill_after(computed, process):
        eventually(lambda: len(lines(log)) >= computed)
        assert not batches.get(batch)["finished_at"]
        assert process.stop() == -signal.SIGKILL

    kill_after(15, batches.worker)
    own_site.start("worker", "--model", "colours")
    kill_after(40, batches.dispatcher)
    for _ in range(2):
        own_site.start("dispatcher")
    kill_after(80, own_site.valkey.process)
    own_site.valkey.keep_running()
    batch = batches.finished(batch, 120)

    results, errors = outcomes(server, "done")
    assert sorted(row["uri"] for row in results + errors) == sorted(f"s3://pictures/{key}" for key in files)
    assert (
        batch["counts"] == json.loads(get(server, "done/manifest.json"))["counts"] == counts(len(results), len(errors))
    )
    assert {row["code"] for row in errors} == {"truncated", "empty_file", "no_video_stream", "unsupported_media"}
    assert (len(errors), batch["passed_over"]) == (11, {"hidden": 2, "sidecar": 1})

    with own_site.redis() as redis:
        redis.flushall()
    log.unlink()
    assert (batches.run(**request)["counts"], lines(log)) == (counts(0, 11, len(results)), [])
    changed = {"corpus/real/photos/cat.png": RED, "corpus/new ?+#%20.png": BLUE}
    for key, paint in changed.items():
        put(server, key, picture(paint))
    assert batches.run(**request)["counts"] == counts(2, 11, len(results) - 1)
    assert sorted(lines(log)) == ["0 0 255", "255 0 0"]
    now, _ = outcomes(server, "done")
    assert len(now) == len({row["uri"] for row in now}) == len(results) + 1
    assert {row["uri"][len("s3://pictures/") :]: row["colour"] for row in now}.items() >= changed.items()


def test_awkward_keys_markers_and_an_output_inside_the_source(s3):
    keys = ["odd/a b+c.png", "odd/#1?100%25.png", "odd/深/фото.png", "odd/tab\t.png"]
    for key in [*keys, "odder/not this.png"]:
        put(s3.server, key, picture())
    put(s3.server, "odd/folder/", b"")
    for reused in (0, 4):
        batch = s3.run("s3://pictures/odd", "s3://pictures/odd/out")
        assert (batch["counts"], batch["passed_over"]["folder_marker"]) == (counts(4 - reused, 0, reused), 1)
    assert sorted(row["uri"] for row in outcomes(s3.server, "odd/out")[0]) == sorted(f"s3://pictures/{x}" for x in keys)
    for source in ("s3://pictures/absent/", "s3://pictures/absent", "s3://absent/a/"):
        assert s3.post(source, "s3://pictures/out").json()["code"] == "input_not_found"


@pytest.mark.slow
def test_credentials_that_stop_working_pause_the_batch(servers, own_site, out):
    for number in range(120):
        put(servers["minio"], f"locked/{number}.png", picture())
    own_site.values |= on(servers["minio"])
    batches = Batches(own_site.start_valkey().listen("api"))
    own_site.start("dispatcher")
    own_site.values["s3_secret_key"] = "revoked"
    worker = own_site.start("worker", "--model", "colours")
    batch = batches.until(batches.start("s3://pictures/locked/", out), lambda now: now["status"] == "paused")
    assert "SignatureDoesNotMatch" in batch["error"]["message"]
    assert batches.steer(batch, "pause")["pending"] >= 40
    assert "SignatureDoesNotMatch" in (out / "report.html").read_text()

    worker.stop()
    own_site.values |= on(servers["minio"])
    own_site.start("worker", "--model", "colours")
    batches.steer(batch, "resume")
    assert (batches.finished(batch)["counts"], (out / "errors.jsonl").read_text()) == (counts(120), "")


def test_an_object_that_changes_after_it_was_listed_has_its_new_version(s3, log, gate):
    for number in range(20):
        put(s3.server, f"changing/{number:02}.png", picture(RED))
    batch = s3.start(
        "s3://pictures/changing/", "s3://pictures/changed", params={"gate": str(gate.path), "log": str(log)}
    )
    eventually(lambda: lines(log))
    version = s3.server.client.put_object(Bucket="pictures", Key="changing/19.png", Body=picture(GREEN))["ETag"]
    gate.open()
    assert s3.finished(batch)["counts"] == counts(20)
    (row,) = (row for row in outcomes(s3.server, "changed")[0] if row["uri"].endswith("19.png"))
    assert (row["colour"], row["version"]) == (GREEN, version.strip('"'))


def test_rows_move_with_objects_that_are_renamed(s3):
    for number in range(3):
        put(s3.server, f"renamed/old/{number}.png", picture(colour(number)))
    s3.run("s3://pictures/renamed/", "s3://pictures/followed")
    for number in range(3):
        put(s3.server, f"renamed/new/{number}.png", picture(colour(number)))
        s3.server.client.delete_object(Bucket="pictures", Key=f"renamed/old/{number}.png")
    assert s3.run("s3://pictures/renamed/", "s3://pictures/followed")["counts"] == counts(reused=3)
    found = sorted((row["uri"], row["colour"]) for row in outcomes(s3.server, "followed")[0])
    assert found == [(f"s3://pictures/renamed/new/{number}.png", colour(number)) for number in range(3)]


def noisy_video(paints):
    """Each frame takes about 200 kB, and is still a colour on average."""
    noise = np.random.default_rng(0).integers(0, 64, (256, 256, 3))
    return video([Image.fromarray(((noise + paint) // 2).astype(np.uint8)) for paint in paints])


def test_a_large_video_is_read_by_ranges(s3):
    content = noisy_video([RED] * 150 + [BLUE] * 150)
    put(s3.server, "large/film.mov", content)
    before = s3.server.bytes_written()
    job = s3.api.run({"url": "s3://pictures/large/film.mov"}, task="describe", params={"frames": 1, "start": 150})
    assert np.argmax(job["result"]["colour"]) == 2
    # The first request is dropped at its headers, and by then may have filled 10 MB of socket buffers.
    assert 0 < s3.server.bytes_written() - before < len(content) / 2


def test_a_decoder_never_gets_ranges_of_two_versions(s3):
    put(s3.server, "swapped", content := os.urandom(4 * 2**20))
    with sources_of(s3.site).open("s3://pictures/swapped") as remote, closing(DecoderFile(remote)) as lent:
        file = readable(lent.file, lambda: None)
        file.seek(2**20 - 5)
        assert (file.read(10), lent.fetch_seconds() > 0) == (content[2**20 - 5 :][:10], True)
        put(s3.server, "swapped", content[::-1])
        file.seek(-10, os.SEEK_END)
        with pytest.raises(OSError, match="could not fetch"):
            file.read()
        with pytest.raises(FileChanged):
            lent.fetch_seconds()


def test_reading_a_remote_file_through_takes_few_requests_and_no_byte_twice():
    content, fetched = os.urandom(100 * 2**20), []

    def fetch(start, stop):
        fetched.append(stop - start)
        return content[start:stop]

    with RangedFile(fetch, len(content)) as file:
        for offset in (len(content) - 9, 50 * 2**20, 0):
            file.seek(offset)
            assert file.read(9) == content[offset : offset + 9]
        assert b"".join(iter(lambda: file.read(2**16), b"")) == content[9:]
    assert (sum(fetched), len(fetched) < 25) == (len(content), True)


@pytest.mark.parametrize("kind", ["folder", "minio", "seaweedfs"])
def test_a_write_replaces_only_the_version_that_it_names(servers, own_site, kind):
    own_site.values |= on(servers[kind]) if kind in servers else {}
    url = "s3://pictures/fenced" if kind in servers else own_site.folder.as_uri()
    place = open_location(sources_of(own_site), url, owner=False)
    first = place.write("a", io.BytesIO(b"first"), ABSENT)
    second = place.write("a", io.BytesIO(b"second"), first)
    for stale in (ABSENT, first):
        with pytest.raises(FileChanged):
            place.write("a", io.BytesIO(b"late"), stale)
    opened = place.open("a")
    with opened.file:
        assert (opened.file.read(), opened.version) == (b"second", second)


def test_a_frozen_dispatcher_that_wakes_adds_no_row(own_site, source, out, log):
    expected = fill(source, 80)
    batches = start_fleet(own_site.start_valkey())
    batch = batches.start(source, out, params={"seconds": 0.02, "log": str(log)})
    eventually(lambda: len(lines(log)) > 25)
    os.kill(batches.dispatcher.pid, signal.SIGSTOP)
    own_site.start("dispatcher")
    eventually(lambda: len(lines(log)) > 55)
    os.kill(batches.dispatcher.pid, signal.SIGCONT)
    assert batches.finished(batch)["counts"] == manifest(out)["counts"] == counts(80)
    assert (colours(out), len(lines(log))) == (expected, 80)


def test_another_service_is_refused_until_the_hold_of_a_dead_batch_lapses(batches, own_site, source, out, gate):
    expected, params = fill(source, 5), {"gate": str(gate.path)}
    other = start_fleet(own_site.start_valkey())
    other.start(source, out, params=params)
    eventually((out / "manifest.json").exists)
    refused = batches.post(source, out, params=params)
    assert (refused.status_code, refused.json()["code"]) == (409, "output_busy")
    other.dispatcher.stop()
    gate.open()
    assert (batches.run(source, out, params=params)["counts"], colours(out)) == (counts(5), expected)


def test_a_batch_with_no_dispatcher_gives_way_to_a_new_one(own_site, source, out):
    fill(source, 3)
    own_site.values["lease_seconds"] = 1
    batches = start_fleet(own_site.start_valkey())
    batches.dispatcher.stop()
    dead = batches.start(source, out)
    assert "no dispatcher" in dead["waiting"]
    time.sleep(1.1)
    assert batches.start(source, out)["id"] == dead["id"]
    new = batches.start(source, out, format="jsonl")
    own_site.start("dispatcher")
    assert (batches.finished(dead)["error"]["code"], batches.finished(new)["counts"]) == ("replaced", counts(3))


def test_a_lost_worker_repeats_only_a_few_segments(own_site, source, out, log):
    (source / "film.mov").write_bytes(video([colour(n) for n in range(60)]))
    batches = start_fleet(own_site.start_valkey())
    batch = batches.start(source, out, params={"segment_seconds": 1, "frames": 1, "seconds": 0.05, "log": str(log)})
    eventually(lambda: len(lines(log)) > 30)
    batches.worker.stop()
    assert len(lines(log)) < 61
    own_site.start("worker", "--model", "colours")
    batches.finished(batch)
    assert [(row["start"], row["colour"]) for row in rows(out)] == [(n, colour(n)) for n in range(60)]
    assert len(lines(log)) <= 61 + 8
    with own_site.redis() as redis:
        assert redis.keys("fq:pieces:*") == []


@pytest.mark.slow
def test_another_worker_goes_on_with_the_cuts_that_the_first_one_found(own_site, source, out, log):
    shots = [RED, GREEN, BLUE] * 10
    (source / "film.mov").write_bytes(video([shot for shot in shots for _ in range(2)]))
    batches = start_fleet(own_site.start_valkey())
    batch = batches.start(source, out, params={"segments": "shots", "frames": 1, "seconds": 0.05, "log": str(log)})
    eventually(lambda: len(lines(log)) > 15)
    batches.worker.stop()
    with own_site.redis() as redis:
        (saved,) = redis.keys("fq:pieces:*")
        assert json.loads(redis.hget(saved, CUTS)) == list(range(2, 60, 2))
        redis.hset(saved, CUTS, json.dumps([*range(2, 58, 2), 59]))  # A second scan would not find this.
    own_site.start("worker", "--model", "colours")
    batches.finished(batch)
    assert [(row["start"], row["colour"]) for row in rows(out)] == list(zip([*range(0, 58, 2), 59], shots, strict=True))
    assert len(lines(log)) <= 31 + 8
