"""`framequeue batch` and its companions, with nothing running beforehand."""

import json
import time
from datetime import datetime

import psutil
import pytest

from framequeue.cli.render.jobs import print_job
from framequeue.cli.time_options import parse_deadline
from framequeue.client.local import running
from framequeue.schema.errors import SetupError
from framequeue.schema.job import Job
from tests.support.batches import colours, counts, fill, lines, manifest
from tests.support.inputs import BLUE, GREEN, MEDIA, RED, picture, video, web_server
from tests.support.servers import Api, eventually, gone


@pytest.fixture
def laptop(own_site):
    del own_site.values["allow"]
    return own_site


def test_the_owner_batches_and_searches_any_folder_and_other_callers_cannot(laptop, source, out):
    (source / "a film.mov").write_bytes(video([RED, GREEN, BLUE]))
    (source / "photo.png").write_bytes(picture([0, 200, 200]))
    (source / "bad\x1b[31m.jpg").touch()
    command = ("batch", source, "--task", "embed", "--out", out, "--param", "segment_seconds=1", "--param", "frames=1")
    assert "dry run: 3 inputs to do" in laptop.command(*command, "--dry-run").stdout
    ended = laptop.command(*command)
    assert (ended.returncode, "3 inputs: 2 succeeded, 0 reused, 1 failed" in ended.stdout) == (1, True)
    ended = laptop.command(*command, "--exclude", "bad*", "--json")
    assert (ended.returncode, json.loads(ended.stdout)["counts"]) == (0, counts(reused=2))
    assert "params.frames 1, not 2" in laptop.command(*command, "--param", "frames=2").stderr

    found = laptop.command("search", out, "0 1 0").stdout.splitlines()
    assert found == [f"1.000  {source}/a film.mov  0:01.0-0:02.0", f"0.707  {source}/photo.png"]
    found = laptop.command("search", out, "--image", source / "photo.png", "--limit", 1, "--json")
    assert json.loads(found.stdout)["uri"] == (source / "photo.png").as_uri()

    request = {"source": source.as_uri(), "out": out.as_uri(), "task": "embed"}
    stranger = Api(running(laptop.settings.data).url, headers={"Framequeue-Owner": "guess"})
    assert stranger.post("/v1/batches", json=request).status_code == 403
    assert (laptop.settings.data / "serve.json").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_the_same_command_goes_on_after_everything_is_killed(laptop, source, out, log):
    expected = fill(source, 150)
    command = ("batch", source, "--task", "describe", "--out", out, "--param", "seconds=0.03", "--param", f"log={log}")
    id = laptop.command(*command, "--no-wait").stdout.strip()
    eventually(lambda: len(lines(log)) > 15)
    assert f"the output is busy with {id}" in laptop.command(*command).stderr
    serve = psutil.Process(running(laptop.settings.data).pid)
    family = [serve, *serve.children(recursive=True)]
    serve.kill()
    eventually(lambda: all(map(gone, family)))
    assert manifest(out)["status"] == "running"

    laptop.values["idle_exit_seconds"] = 1
    batch = json.loads(laptop.command(*command, "--json").stdout)
    assert (batch["id"], batch["counts"], colours(out)) == (id, counts(150), expected)
    eventually(lambda: not running(laptop.settings.data))


def test_steering_by_command(batches, laptop, source, out):
    laptop.values["url"] = batches.api.base_url
    fill(source, 2)
    id = laptop.command(
        "batch", source, "--task", "embed", "--model", "unstaffed", "--out", out, "--no-wait"
    ).stdout.strip()
    batches.until({"id": id}, lambda now: now["listed"])
    assert f"{id}: paused: 0 of 2" in laptop.command("pause", id).stdout
    assert f"{id}: running" in laptop.command("resume", id, "--no-wait").stdout
    assert f"{id}: canceled" in laptop.command("cancel", id).stdout
    assert laptop.command("batches").stdout.startswith(f"{id}  canceled")
    assert laptop.command("status", id, "--watch").returncode == 1


def test_a_list_is_sent_along_if_the_service_may_not_read_it(own_site, source, out):
    own_site.values["allow"] = out
    own_site.values["url"] = own_site.listen("serve").base_url
    with web_server(lambda request: (200, {}, picture()) if request.path == "/1" else (404, {}, b"")) as port:
        (listed := source / "list.csv").write_text(f"http://127.0.0.1:{port}/1,cat\n")
        assert own_site.command("batch", listed, "--task", "describe", "--out", out).returncode == 0
    assert colours(out) == {f"http://127.0.0.1:{port}/1": RED}


@pytest.mark.skipif(not MEDIA.exists(), reason="the corpus is absent")
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_white_parrot_finds_the_cockatoo(site, out):
    del site.values["catalog"]
    ended = site.command("batch", MEDIA / "real", "--task", "embed", "--out", out, "--json")
    assert json.loads(ended.stdout)["counts"] == counts(40)
    best = json.loads(site.command("search", out, "a white parrot", "--json").stdout.splitlines()[0])
    assert (best["uri"].rpartition("/")[2], best["start"], best["end"]) == ("cockatoo_720p.mp4", 0, 14)


@pytest.fixture
def berlin(monkeypatch):
    """The evening before the clocks go forward."""
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield datetime.fromisoformat("2031-03-29T22:00+01:00")
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("07:00", "2031-03-30T07:00+02:00"),
        (" 7 AM", "2031-03-30T07:00+02:00"),
        ("11:30pm", "2031-03-29T23:30+01:00"),
        ("12am", "2031-03-30T00:00+01:00"),
        ("8h30m", "2031-03-30T07:30+02:00"),
        ("1d 8.5h", "2031-03-31T07:30+02:00"),
        ("2031-04-01 06:15", "2031-04-01T06:15+02:00"),
        ("2031-04-01T06:15Z", "2031-04-01T08:15+02:00"),
    ],
)
def test_deadlines_are_on_the_users_clock(berlin, text, moment):
    assert parse_deadline(text, berlin) == datetime.fromisoformat(moment)


@pytest.mark.parametrize("text", ["7", "25:00", "13pm", "soon", "01/04/2031", "2020-01-01T07:00"])
def test_a_deadline_that_is_unclear_or_past_is_refused(berlin, text):
    with pytest.raises(SetupError, match="--finish-by"):
        parse_deadline(text, berlin)


@pytest.mark.parametrize(
    ("task", "result", "printed"),
    [
        ("caption", {"text": "A cat\x1b", "finish_reason": "length"}, "A cat\\x1b [cut short]"),
        (
            "score",
            {"scores": [{"continuation": x, "logprob": -len(x)} for x in ("yes", "no")]},
            "'no' -2.00, 'yes' -3.00",
        ),
    ],
)
def test_captions_and_scores_are_printed_plainly(capsys, task, result, printed):
    print_job("a.jpg", Job.model_construct(task=task, result=result), as_json=False)
    assert capsys.readouterr().out == f"a.jpg: {printed}\n"
