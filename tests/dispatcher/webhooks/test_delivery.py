"""What a receiver gets, and what its answers mean."""

import json
import subprocess
import threading
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from framequeue.cli.time_options import parse_since
from framequeue.dispatcher.webhooks.signed_request import retry_after
from framequeue.processes import python_command
from tests.support.batches import Batches, fill
from tests.support.inputs import Gate
from tests.support.receivers import HANG, Receiver, delivery_of
from tests.support.servers import eventually, free_port


def secret(api):
    return api.get("/v1/webhooks/secret").json()["secret"]


def ended(delivery):
    return delivery["status"] != "pending"


def test_every_way_that_a_job_ends(api, receiver, gate):
    common = {"webhook": f"{receiver.url}/hook?a=%2F+b", "metadata": {"order": "é"}}
    jobs = {
        "succeeded": api.submit("a", **common),
        "failed": api.submit(b"not a picture", **common),
        "expired": api.submit("a", model="unstaffed", ttl=0.01, **common),
        "canceled": api.submit("a", model="unstaffed", params={"gate": str(gate.path)}, **common),
    }
    api.post(f"/v1/jobs/{jobs['canceled']['id']}/cancel")
    for status, job in jobs.items():
        post = receiver.about(job)
        event = Webhook(secret(api)).verify(post.body, post.headers)
        assert (event["type"], event["data"], post.path) == (f"job.{status}", api.job(job), "/hook?a=%2F+b")
        assert (event["timestamp"], event["data"]["metadata"]) == (event["data"]["finished_at"], {"order": "é"})
    assert len({post.id for post in receiver.posts}) == len(receiver.posts) == 4


def test_a_large_result_is_left_out_with_its_address(api, receiver):
    job = api.submit("a", params={"padding": 200_000}, webhook=receiver.url)
    data = receiver.about(job).event["data"]
    assert (data["status"], data["result"]) == ("succeeded", None)
    assert len(api.get(data["result_url"]).json()["result"]["padding"]) == 200_000


def test_a_batch_tells_of_risk_pause_and_end(api, receiver, tmp_path):
    fill(tmp_path / "in", 3)
    gate, batches = Gate(tmp_path), Batches(api)
    due = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
    fields = {"task": "echo", "params": {"gate": str(gate.path)}, "finish_by": due, "metadata": {"night": 1}}
    receiver.answer = lambda post: 204 if gate.path.exists() else 500  # So each is sent after the batch has moved on.
    try:
        batch = batches.start(tmp_path / "in", tmp_path / "out", webhook=receiver.url, **fields)
        batches.until(batch, lambda now: now["events"])
        batches.steer(batch, "pause")
        batches.steer(batch, "resume")
    finally:
        gate.open()
    posts = [receiver.about(batch, f"batch.{name}") for name in ("at_risk", "paused", "succeeded")]
    seen = [Webhook(secret(api)).verify(post.body, post.headers)["data"] for post in posts]
    assert [x["status"] for x in seen] == ["running", "paused", "succeeded"]
    assert (seen[0]["at_risk"], seen[2]["counts"]["succeeded"], seen[2]["metadata"]) == (True, 3, {"night": 1})


def test_only_2xx_counts_and_each_try_is_logged(api, receiver):
    answers = iter([(500, {}, b"boom" + b"x" * 10**6), (302, {"Location": "/elsewhere"}, b""), HANG, (200, {}, b"ok")])
    receiver.answer = lambda post: next(answers)
    delivery = delivery_of(api, api.submit("a", webhook=receiver.url), ended)
    assert (delivery["status"], delivery["next_try_at"]) == ("delivered", None)
    assert [(x["status"], x["reply"][:4]) for x in delivery["tries"]] == [
        (500, "boom"),
        (302, ""),
        (None, ""),
        (200, "ok"),
    ]
    assert (len(delivery["tries"][0]["reply"]), delivery["tries"][2]["error"]) == (512, "no answer within 3 s")
    assert {(post.path, post.id, post.body) for post in receiver.posts} == {
        ("/", delivery["id"], receiver.posts[0].body)
    }


def test_retry_after_is_heeded(api, receiver):
    receiver.answer = lambda post: (429, {"Retry-After": "600"}, b"")
    first = delivery_of(api, api.submit("a", webhook=receiver.url), lambda x: x["tries"])
    second = delivery_of(api, api.submit("b", webhook=receiver.url))
    for delivery in (first, second):
        assert datetime.fromisoformat(delivery["next_try_at"]).timestamp() >= receiver.posts[0].at + 600
    receiver.answer = lambda post: 204
    api.post(f"/v1/webhooks/deliveries/{first['id']}/replay")
    eventually(lambda: {post.id for post in receiver.taken} == {first["id"], second["id"]})


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("", 0), ("soon", 0), ("-3", 0), ("9" * 99, 86_400), ("Sun, 06 Nov 1994 08:49:37 GMT", 0)],
)
def test_retry_after_as_servers_write_it(header, seconds):
    assert retry_after(header) == seconds


def test_410_stops_it_until_a_replay(api, receiver):
    receiver.answer = lambda post: 410
    old = delivery_of(api, api.submit("a", webhook=receiver.url), ended)
    since = datetime.now(UTC).isoformat()
    new = [delivery_of(api, api.submit(text, webhook=receiver.url), ended) for text in "bc"]
    assert [(x["status"], x["try_count"]) for x in (old, *new)] == [("failed", 1)] * 3
    assert api.get("/v1/webhooks/deliveries?status=failed&limit=2").json() == {
        "deliveries": new[::-1],
        "next": new[0]["id"],
    }

    receiver.answer = lambda post: 204
    assert api.site.command("webhooks", "replay", "--since", since).stdout == "2 due again\n"
    eventually(lambda: {post.id for post in receiver.taken} == {x["id"] for x in new})
    assert "pending" in api.site.command("webhooks", "replay", old["id"]).stdout
    assert eventually(lambda: receiver.taken[2:])[0].id == old["id"]


def test_since_as_people_type_it():
    now = datetime(2031, 5, 17, 12, tzinfo=UTC)
    assert parse_since(" 1D 2h30m", now) == now - timedelta(days=1, hours=2.5)
    assert parse_since("2031-05-17 07:00Z", now) == now - timedelta(hours=5)


def test_a_deleted_job_keeps_its_waiting_webhook(api, receiver):
    receiver.answer = lambda post: 500
    job = api.run("kept", webhook=receiver.url)
    assert [api.delete(f"/v1/jobs/{job['id']}").status_code for _ in range(2)] == [204, 404]
    receiver.answer = lambda post: 204
    post = receiver.about(job)
    assert post.event["data"] == job
    eventually(lambda: api.get(f"/v1/webhooks/deliveries/{post.id}").status_code == 404)


def test_a_secret_is_rotated_with_an_overlap(api, receiver):
    def verifiers():
        post = receiver.about(api.submit("a", webhook=receiver.url))
        for one in secrets:
            try:
                yield bool(Webhook(one).verify(post.body, post.headers))
            except WebhookVerificationError:
                yield False

    secrets = [secret(api), api.post("/v1/webhooks/secret/rotate").json()["secret"]]
    assert (secret(api), list(verifiers())) == (secrets[1], [True, True])
    secrets.append(api.post("/v1/webhooks/secret/rotate?overlap_seconds=0").json()["secret"])
    assert list(verifiers()) == [False, False, True]


def test_a_hanging_path_delays_no_other(api, receiver):
    let_go = threading.Event()
    receiver.answer = lambda post: 204 if post.path == "/well" or let_go.wait() else 500
    try:
        for _ in range(40):
            api.submit("a", webhook=f"{receiver.url}/hanging")
        receiver.about(api.submit("a", webhook=f"{receiver.url}/well"))
        assert len(receiver.posts) < 20
    finally:
        let_go.set()
    eventually(lambda: len({post.id for post in receiver.taken}) == 41)


def test_a_receiver_that_comes_back_is_not_flooded(api):
    port, let_go = free_port(), threading.Event()
    jobs = [api.submit("a", webhook=f"http://127.0.0.1:{port}/order/{number}") for number in range(100)]
    api.finished(jobs[-1])
    with Receiver(lambda post: let_go.wait() and 204, port) as receiver:
        eventually(lambda: receiver.posts)
        api.run("this gives the dispatcher time to send more")
        open_at_once = len({post.id for post in receiver.posts})
        let_go.set()
        eventually(lambda: len({post.id for post in receiver.taken}) == 100)
    assert open_at_once <= 25


def test_listen_verifies_and_prints(api):
    command = python_command("framequeue", "webhooks", "listen", "--port", "0", "--json")
    with subprocess.Popen(
        command, env=api.site.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as listening:
        try:
            greeting = listening.stderr.readline()
            assert greeting.startswith("listening"), listening.stderr.read()
            url = greeting.split()[2]
            assert api.post(url, json={"type": "job.succeeded"}).status_code == 401
            job = api.run("a", webhook=url)
            assert json.loads(listening.stdout.readline())["data"] == job
            assert delivery_of(api, job, ended)["status"] == "delivered"
        finally:
            listening.terminate()


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/", "127.0.0.1/hook", "http://", "http://127.0.0.1:99999/"])
def test_a_wrong_address_is_refused_at_submit(api, url):
    reply = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"text": "a"}], "webhook": url})
    assert (reply.status_code, reply.json()["detail"][:8]) == (422, "webhook:")
