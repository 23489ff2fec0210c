"""Models whose answers take many steps, and the events that follow them."""

import json

import pytest

from tests.support.inputs import RED, video
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def typing(shared_site, api):
    worker = shared_site.worker(api, "typist")
    yield api
    worker.ask_to_stop()


def events(api, job):
    with api.stream("GET", f"/v1/jobs/{job['id']}/events") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        for line in reply.iter_lines():
            field, _, value = line.partition(": ")
            if field == "event":
                name = value
            elif field == "data":
                yield name, json.loads(value)


def read_until(stream, wanted, text=""):
    for name, data in stream:
        if name == "text":
            text = text[: data["offset"]] + data["text"]
        if text == wanted:
            return
    raise AssertionError(f"the stream ended at {text!r}")


def test_text_streams_while_the_job_runs(typing, gate):
    job = typing.submit("one 二 three", task="type", params={"gate": str(gate.path)})
    stream = events(typing, job)
    read_until(stream, "one 二")
    assert typing.job(job)["status"] == "running"
    gate.open()
    (text, last), (status, ended) = stream
    assert (text, last) == ("text", {"offset": 5, "text": " three"})
    assert (status, ended) == ("status", typing.job(job))


def test_a_late_follower_gets_the_whole_text(typing):
    job = typing.run("all of it", task="type")
    assert list(events(typing, job)) == [("text", {"offset": 0, "text": "all of it"}), ("status", job)]


def test_events_of_jobs_that_never_run(api):
    assert api.get("/v1/jobs/nobody/events").status_code == 404
    canceled, deleted = (api.submit("x", model="unstaffed") for _ in range(2))
    streams = [events(api, canceled), events(api, deleted)]
    assert [next(stream)[1]["status"] for stream in streams] == ["queued", "queued"]
    api.post(f"/v1/jobs/{canceled['id']}/cancel")
    assert [data["status"] for _, data in streams[0]] == ["canceled"]
    api.delete(f"/v1/jobs/{deleted['id']}")
    assert [data.get("code") or data["status"] for _, data in streams[1]] in (["not_found"], ["canceled"])


def test_jobs_join_and_leave_a_running_batch(typing, gate):
    long = typing.submit("a long answer", task="type", params={"gate": str(gate.path)})
    read_until(events(typing, long), "a long")
    assert typing.run("short", task="type")["result"] == {"text": "short", "batch": 2}
    assert typing.run("x", task="type", params={"misbehave": "refuse"})["error"]["code"] == "not_for_me"
    assert typing.job(long)["status"] == "running"
    typing.post(f"/v1/jobs/{long['id']}/cancel")
    assert any(typing.run("alone " * 20, task="type")["result"]["batch"] == 1 for _ in range(50))


def test_a_crash_in_a_step_costs_its_company_nothing(typing, gate):
    innocent = typing.submit("still here now", task="type", params={"gate": str(gate.path)})
    stream = events(typing, innocent)
    read_until(stream, "still here")
    guilty = typing.submit("a b c d", task="type", params={"misbehave": "segfault"})
    eventually(lambda: typing.job(innocent)["attempts"] == 2)
    gate.open()
    assert typing.finished(innocent)["result"]["text"] == "still here now"
    assert typing.finished(guilty)["error"]["code"] == "crashed"
    read_until(stream, "still here now", "still here")


def test_segments_that_finish_out_of_order_keep_their_places(typing):
    job = typing.run(video([RED] * 4), task="type", params={"segment_seconds": 1, "frames": 2})
    segments = job["result"]["segments"]
    assert [x["start"] for x in segments] == [0, 1, 2, 3]
    assert [x["text"] for x in segments] == [str((x["start"], x["end"])) for x in segments]
