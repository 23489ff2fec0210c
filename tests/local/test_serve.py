"""`serve`, and the commands that find or start one."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from framequeue.client.local import running
from tests.support.inputs import BLUE, GREEN, RED, picture, video, web_server
from tests.support.servers import eventually, gone


def test_named_models_load_at_once_and_others_at_their_first_job(site):
    api = site.listen("serve", "--model", "nothing")
    eventually(lambda: api.get("/readyz").is_success)
    assert (len(api.workers("nothing")), api.workers("echo")) == (1, [])
    with web_server(lambda _: (200, {}, picture())) as port:
        assert api.run({"url": f"http://127.0.0.1:{port}/"})["result"]["seen"] == [[RED]]


def test_the_private_valkey_syncs_every_write_and_has_no_port(site):
    with site.start_valkey().redis() as redis:
        config = redis.config_get("appendonly", "appendfsync", "port")
    assert config == {"appendonly": "yes", "appendfsync": "always", "port": "0"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_jobs_outlast_a_stop(site, gate, how):
    api = site.listen("serve")
    done, held, queued = api.run(picture(GREEN)), gate.hold(api), api.submit(picture(BLUE))
    family = psutil.Process(api.process.pid).children(recursive=True)
    os.kill(api.process.pid, how)
    assert api.process.stop(patience=60) == (0 if how == signal.SIGINT else -how)
    eventually(lambda: all(map(gone, family)))
    gate.open()
    api = site.listen("serve")
    assert api.job(done) == done
    assert [api.finished(job)["result"]["seen"] for job in (held, queued)] == [["gate"], [[BLUE]]]


def test_serve_replaces_a_killed_valkey_and_worker(site):
    api = site.listen("serve")
    done = api.run("a")
    for child in (killed := psutil.Process(api.process.pid).children()):
        child.kill()
    eventually(lambda: all(map(gone, killed)) and api.get("/readyz").is_success)
    assert (api.job(done), api.run("b")["status"]) == (done, "succeeded")


def test_a_model_that_cannot_load_fails_its_jobs_with_the_cause(site):
    api = site.listen("serve")
    assert "the weights are bad" in api.run("a", model="broken")["error"]["message"]
    assert "needs 100000 GB of memory" in api.run("a", task="embed", model="giant")["error"]["message"]
    assert api.run("a")["status"] == "succeeded"


def test_a_named_model_that_cannot_load_stops_serve(site):
    ended = site.command("serve", "--port", 0, "--model", "giant")
    assert (ended.returncode, "needs 100000 GB of memory" in ended.stderr) == (1, True)


def test_a_folder_is_served_once(site):
    api = site.listen("serve")
    ended = site.command("serve", "--port", 0)
    assert (ended.returncode, f"already served at {api.base_url}" in ended.stderr) == (1, True)


def test_submit_starts_one_service_that_leaves_when_idle(site):
    site.values["idle_exit_seconds"] = 3
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda text: site.command("submit", "echo", "--text", text, "--json"), "abc"))
    jobs = [json.loads(run.stdout) for run in runs]
    assert [job["result"]["seen"] for job in jobs] == [["a"], ["b"], ["c"]]
    assert len({job["result"]["pid"] for job in jobs}) == 1
    eventually(lambda: not running(site.settings.data))
    assert json.loads(site.command("status", jobs[0]["id"], "--json").stdout) == jobs[0]


def test_serve_takes_over_from_a_service_started_on_demand(site):
    id = site.command("submit", "echo", "--text", "a", "--no-wait").stdout.strip()
    assert site.listen("serve").finished({"id": id})["result"]["seen"] == ["a"]


def test_an_edited_catalog_takes_effect_at_the_next_submit(site):
    site.values["catalog"] = catalog = site.folder / "catalog.toml"
    for name in ("first", "second"):
        catalog.write_text(f'[models.{name}]\nclass = "stand_ins:Nothing"')
        assert json.loads(site.command("submit", "nothing", "--text", "a", "--json").stdout)["model"] == name


def test_submit_reports_each_input(api, site):
    (album := site.folder / "album").mkdir()
    for name, content in {
        "a\x1b[31m.png": picture(),
        "b.mov": video([BLUE]),
        "c.jpg": b"",
        "._a": b"",
        "n.txt": b"",
    }.items():
        (album / name).write_bytes(content)
    ended = site.command("submit", "echo", album, site.folder / "absent", "--param", "frames=1", "--url", api.base_url)
    first, second, third = ended.stdout.splitlines()
    assert first.startswith(f'{album}/a\\x1b[31m.png: {{"seen": [[[255.0, 0.0, 0.0]]]')
    assert '"seen": [[[0.0, 0.0, 255.0]]]' in second
    assert third == f"{album}/c.jpg: failed: The file is empty."
    assert (ended.returncode, "absent: not submitted: No such file" in ended.stderr) == (1, True)


def test_status_cancel_and_models(api, site):
    site.values["url"] = api.base_url
    id = site.command("submit", "echo", "--text", "a", "--model", "unstaffed", "--no-wait").stdout.strip()
    assert "queued: no worker is running unstaffed" in site.command("status", id).stdout
    assert site.command("cancel", id).stdout == f"{id}: canceled\n"
    assert "there is no job 'nope'" in site.command("status", "nope").stderr
    assert "cpu: ready" in site.command("models").stdout


def test_models_lists_the_catalog_without_starting_anything(site):
    models = {x["name"]: x for x in map(json.loads, site.command("models", "--json").stdout.splitlines())}
    assert models["siglip2-base"]["default_for"] == ["embed", "classify"]
    assert not running(site.settings.data)


def test_frames(site):
    for name, content in {"clip": video([RED, GREEN, BLUE]), "photo.jpg": picture(), "bad.mp4": b""}.items():
        (site.folder / name).write_bytes(content)
    out = site.folder / "out"
    site.command("frames", site.folder / "clip", "--out", out)
    (site.folder / "album").mkdir()
    (site.folder / "unsaved.jpg").write_bytes(picture())
    (out / "unsaved.jpg" / "000.png").mkdir(parents=True)
    names = ("bad.mp4", "album", "unsaved.jpg", "clip", "photo.jpg")
    ended = site.command("frames", *(site.folder / x for x in names), "--out", out, "--count", 3)
    entries = {x.name: json.loads((x / "media.json").read_text()) for x in out.iterdir()}
    assert (ended.returncode, entries["bad.mp4"]["error"]["code"]) == (1, "empty_file")
    assert "error" in entries["album"] and "error" in entries["unsaved.jpg"] and "Traceback" not in ended.stderr
    assert (entries["clip"]["frame_times"], entries["photo.jpg"]["kind"]) == ([0, 1, 2], "image")
    assert [list(Image.open(x).getpixel((0, 0))) for x in sorted((out / "clip").glob("*.png"))] == [RED, GREEN, BLUE]

    site.command("frames", site.folder / "clip", "--out", out, "--segments", "shots", "--fps", 1, "--start", 1)
    shots = json.loads((out / "clip" / "media.json").read_text())["segments"]
    assert shots == [{"start": 1, "end": 2, "frame_times": [1]}, {"start": 2, "end": 3, "frame_times": [2]}]
    assert [list(Image.open(x).getpixel((0, 0))) for x in sorted((out / "clip").glob("segment-*"))] == [GREEN, BLUE]
