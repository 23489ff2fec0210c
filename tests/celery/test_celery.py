"""`framequeue.celery`, in a real `celery worker` of two slots, with Valkey or RabbitMQ as its broker."""

import gc
import os
import secrets
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from celery import chord, group
from celery.exceptions import ChordError, Reject, Retry
from kombu.exceptions import OperationalError

from framequeue import Client, JobError, SetupError
from framequeue import celery as integration
from tests.celery.rabbitmq import rabbitmq
from tests.celery.users_app import make
from tests.client.test_client import strongest, unreliable_proxy
from tests.support.inputs import BLUE, GREEN, RED, picture
from tests.support.servers import Site, eventually, free_port
from tests.support.usage import jobs_of

HOLD = {"task": "caption", "params": {"prompt": "hold"}}


class Shop:
    """The app, its broker and its workers."""

    def __init__(self, site, url, key="", broker=None):
        self.site = site.start_valkey()
        backend = site.valkey.url.replace("unix://", "redis+socket://")
        self.app = make(broker or backend, backend)
        self._variables = {"CELERY_BROKER_URL": broker or backend, "CELERY_RESULT_BACKEND": backend}
        self._variables |= {"FRAMEQUEUE_URL": url, "FRAMEQUEUE_KEY": key}

    def start_worker(self):
        command = [sys.executable, "-m", "celery", "--app", "tests.celery.users_app", "worker", "--concurrency", "2"]
        command += ["--without-mingle", "--without-gossip", "--hostname", secrets.token_hex(4)]
        options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.DEVNULL}
        worker = self.site.spawn(command, env=os.environ | self._variables, **options)
        assert self.app.same.delay("up").get(60) == "up"
        return worker


@pytest.fixture(scope="module")
def shop(service, tmp_path_factory):
    key = service.post("/v1/keys", json={"name": "shop", "read": [(service.site.folder / "allowed").as_uri()]})
    key = key.json()["secret"]
    with Site(tmp_path_factory.mktemp("shop")) as site, Client(service.url, key) as client:
        shop = Shop(site, service.url, key)
        shop.client = client
        shop.start_worker()
        yield shop


def test_delay_chain_group_and_chord(shop, folder):
    app, run = shop.app, shop.app.run
    (path := folder / "blue.png").write_bytes(picture(BLUE))
    sent = [
        run.delay(path.as_uri(), task="embed"),
        (app.same.s([picture(RED), {"text": "green"}]) | run.s(task="embed") | app.same.s()).delay(),
        group(run.s(str(path), task="embed"), run.s(task="embed", text="red")).delay(),
        chord(run.s(picture(x), task="caption", params={"prompt": "it"}) for x in (RED, GREEN))(app.field.s("text")),
    ]
    alone, chained, grouped, texts = (result.get(60) for result in sent)
    assert alone == shop.client.run("embed", path).result
    assert strongest(chained["embeddings"]) == [0, 1]
    assert strongest(result["embeddings"][0] for result in grouped) == [2, 0]
    assert texts == ["image:red it", "image:green it"]


def test_it_raises_the_jobs_error(shop):
    run = shop.app.run
    cases = {
        "unsupported_media": run.delay(b"no picture", task="embed"),
        "unknown_task": run.delay(picture(), task="dance"),
        "invalid_request": run.delay(picture(), task="embed", parms={}),
        "invalid_input": run.delay({"uri": "s3://a/b"}, task="embed"),
    }
    for code, result in cases.items():
        with pytest.raises(JobError) as failed:
            result.get(60)
        assert failed.value.code == code
    with pytest.raises((JobError, ChordError), match="not an image"):  # Whichever Celery hears of first.
        chord([run.s(picture(), task="embed"), run.s(b"bad", task="embed")])(shop.app.same.s()).get(60)


def test_waiting_holds_no_slot_and_revoking_cancels(shop):
    def statuses():
        return {job["status"] for job in jobs_of(shop.client) if job["metadata"] == {"held": True}}

    waiting = group(shop.app.run.s(picture(), **HOLD, metadata={"held": True}) for _ in range(3)).delay()
    eventually(lambda: {result.state for result in waiting.results} == {"RETRY"})
    assert shop.app.same.delay("free").get(60) == "free"
    assert statuses() <= {"queued", "running"}
    waiting.revoke()
    eventually(lambda: statuses() == {"canceled"})


def test_a_message_that_comes_twice_makes_one_job(shop):
    def send(colour):
        shop.app.run.apply_async([picture(colour)], {"task": "embed", "metadata": {"order": 7}}, task_id="örder 7")

    for colour in (RED, RED, RED, GREEN):
        send(colour)
    eventually(lambda: not shop.site.redis().llen("celery") and not shop.site.redis().hlen("unacked"))
    assert sum(job["metadata"] == {"order": 7} for job in jobs_of(shop.client)) == 2


def test_with_no_worker_it_waits_in_place(service, key):
    run = make("memory://", url=service.url, key=key).run
    assert strongest(run(picture(GREEN), task="embed")["embeddings"]) == [1]
    assert strongest(run.apply([picture(BLUE)], {"task": "embed"}).get()["embeddings"]) == [2]


def deliver(run, **kwargs):
    """One delivery, as a worker makes it. Gives the arguments of the next."""
    run.push_request(id="1", args=[], kwargs=kwargs, called_directly=False)
    with pytest.raises(Retry) as again:
        run.run(**kwargs)
    return again.value.sig.kwargs


def test_a_busy_or_absent_service_is_waited_for_in_the_broker(service, key, client):
    with unreliable_proxy(service, iter([503, "lose", None, 502])) as (url, times):
        run, kwargs = make("memory://", url=url, key=key).run, {"input": picture(), **HOLD}
        for deliveries in range(1, 5):
            kwargs = deliver(run, **kwargs)
            assert len(times) == deliveries
    assert [job["id"] for job in jobs_of(client)] == [kwargs["_job"]]
    client.cancel(kwargs["_job"])


def test_a_full_queue_is_waited_for_however_long(service, monkeypatch):
    key = service.post("/v1/keys", json={"name": "one-at-a-time", "max_queued": 1}).json()["secret"]
    run = make("memory://", url=service.url, key=key).run
    monkeypatch.setattr(integration, "OUTAGE_PATIENCE_SECONDS", -1)
    first, second = (deliver(run, input=picture(colour), **HOLD) for colour in (RED, GREEN))
    assert second["_job"] is None
    Client(service.url, key).cancel(first["_job"])
    Client(service.url, key).cancel(deliver(run, **second)["_job"])


def test_a_crowd_of_waiting_tasks_is_spread_out_and_a_lone_one_is_not():
    pace = integration._Pace()
    with patch("time.monotonic", lambda: 1000):
        pauses = [pace.pause(0) for _ in range(30_000)]
    assert pauses[0] <= 0.25 and pauses[500] == pytest.approx(25) and max(pauses) == 900
    assert 24 <= integration._Pace().pause(10**6) <= 30


def test_a_wrong_address_fails_in_the_end():
    run = make("memory://", url=f"127.0.0.1:{free_port()}").run
    kwargs = deliver(run, task="embed", text="red")
    later = kwargs["_away_since"] + integration.OUTAGE_PATIENCE_SECONDS + 1
    with patch("time.time", lambda: later), pytest.raises(SetupError, match="cannot reach"):
        deliver(run, **kwargs)


def test_a_message_stays_if_the_broker_does_not_take_the_next():
    run = make("memory://", url=f"127.0.0.1:{free_port()}").run
    with patch.object(run.app, "send_task", side_effect=OperationalError), pytest.raises(Reject) as rejected:
        deliver(run, task="embed", text="red")
    assert rejected.value.requeue


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["on Valkey", "on RabbitMQ, with its worker killed"])
def test_a_chord_over_500_jobs(site, gate, tmp_path_factory, killed):
    """On Redis, Celery itself loses a message that a worker is just taking as it is killed."""
    api = site.start_valkey().listen("api")
    site.worker(api)

    def made():
        return api.get("/v1/jobs?limit=1000").json()["jobs"]

    running = rabbitmq(tmp_path_factory.mktemp("rabbitmq")) if killed else nullcontext()
    with running as broker, Site(tmp_path_factory.mktemp("shop")) as own:
        shop = Shop(own, str(api.base_url), broker=broker)
        app, worker, words = shop.app, shop.start_worker(), [str(number) for number in range(500)]
        params = {"gate": str(gate.path)}
        result = chord(app.run.s({"text": x}, task="echo", params=params) for x in words)(app.field.s("seen"))
        if killed:
            eventually(lambda: made())
            psutil.Process(worker.pid).children()[0].kill()  # One slot, and then all of it.
            eventually(lambda: len(made()) > 100)
            os.killpg(worker.pid, signal.SIGKILL)
            assert len(made()) < 500
            shop.start_worker()
        eventually(lambda: len(made()) >= 500, 120)
        if killed:  # None waits in the worker, where a few would keep RabbitMQ from sending it any other task.
            assert not any(app.control.inspect(timeout=60, limit=1).scheduled().values())
        for number in range(5):  # No job can end yet, so each of these has found a slot among 500 waiting tasks.
            assert app.same.delay(number).get(60) == number
        assert not result.ready()
        gate.open()
        assert result.get(150) == [[x] for x in words]
        del result
        gc.collect()  # A result unsubscribes as it goes, and needs its Valkey for that.
    assert [job["status"] for job in made()] == ["succeeded"] * 500
