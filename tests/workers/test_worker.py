"""Batching, and what happens when inputs, models, decoders, workers and Redis fail."""

import os
import signal

import psutil
import pytest

from tests.support.inputs import GREEN, RED, picture
from tests.support.servers import eventually, gone


def children(worker, kind):
    return [x for x in psutil.Process(worker.pid).children() if kind in " ".join(x.cmdline())]


def in_one_batch(api, gate, *params):
    gate.hold(api)
    jobs = [api.submit(f"text {index}", params=each) for index, each in enumerate(params)]
    eventually(lambda: all(api.job(job)["status"] == "running" for job in jobs))
    gate.open()
    return [api.finished(job) for job in jobs]


def test_waiting_jobs_share_a_batch_and_a_lone_one_goes_at_once(api, gate):
    jobs = in_one_batch(api, gate, *[{}] * 5)
    assert [(job["result"]["seen"], job["result"]["batch"]) for job in jobs] == [([f"text {n}"], 5) for n in range(5)]
    lone = api.run("lone")["result"]
    assert (lone["batch"], lone["pid"]) == (1, jobs[0]["result"]["pid"])


def test_decoding_goes_on_while_the_model_is_busy(api, gate):
    busy = gate.hold(api)
    assert api.run(picture()[:60])["error"]["code"] == "truncated"
    assert api.job(busy)["status"] == "running"


def test_a_bad_input_is_named(api):
    job = api.run(picture(), b"")
    assert (job["error"]["code"], job["attempts"]) == ("empty_file", 1)
    assert job["error"]["message"].startswith("input 1: ")


@pytest.mark.parametrize(
    ("fault", "code", "cause", "attempts"),
    [
        ("prepare", "not_for_me", "refused in prepare", 1),
        ("raise", "model_error", "ValueError: raised in run", 1),
        ("segfault", "crashed", "SIGSEGV", 4),
        ("hang", "crashed", "no progress", 4),
    ],
)
def test_a_job_that_breaks_the_model_fails_alone(api, gate, fault, code, cause, attempts):
    first, bad, last = in_one_batch(api, gate, {}, {"misbehave": fault}, {})
    assert (first["result"]["seen"], last["result"]["seen"]) == (["text 0"], ["text 2"])
    assert (bad["error"]["code"], bad["attempts"]) == (code, attempts)
    assert cause in bad["error"]["message"]


@pytest.fixture
def roles(site):
    site.values["decode_timeout"] = 3
    api = site.start_valkey().listen("api")
    return api, site.worker(api)


def test_a_hung_decoder_is_killed_and_replaced(roles):
    api, worker = roles
    api.run(picture())
    (decoder,) = children(worker, "decoder_process")
    decoder.suspend()
    job = api.run(picture(GREEN))
    assert (job["result"]["seen"], job["attempts"]) == ([[GREEN]], 2)
    assert gone(decoder)


def test_children_that_die_while_idle_cost_no_job_anything(roles):
    api, worker = roles
    for child in (killed := children(worker, "_process")):
        child.kill()
    eventually(lambda: all(map(gone, killed)))
    job = api.run(picture())
    assert (job["result"]["seen"], job["attempts"]) == ([[RED]], 1)


def test_a_killed_worker_takes_its_children_along_and_its_job_runs_again(roles, site, gate):
    api, worker = roles
    job = gate.hold(api)
    orphans = children(worker, "_process")
    orphans[0].suspend()
    worker.stop()
    eventually(lambda: all(map(gone, orphans)))
    gate.open()
    site.worker(api)
    assert (api.finished(job)["status"], api.job(job)["attempts"]) == ("succeeded", 2)


def test_a_frozen_worker_cannot_overwrite_the_result(roles, site, gate):
    api, frozen = roles
    job = gate.hold(api)
    os.kill(frozen.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    gate.open()
    second = site.worker(api)
    result = api.finished(job)["result"]
    assert result["pid"] == children(second, "model_process")[0].pid
    second.ask_to_stop()
    second.stop(patience=20)
    os.kill(frozen.pid, signal.SIGCONT)
    assert api.run("after")["status"] == "succeeded"
    assert api.job(job)["result"] == result


def test_a_job_that_outlasts_its_lease_runs_once(roles, gate):
    api, _ = roles
    job = gate.hold(api)
    assert api.job(job, wait=5)["status"] == "running"
    gate.open()
    assert api.finished(job)["attempts"] == 1


def test_sigterm_finishes_the_jobs_in_hand_and_takes_no_more(roles, gate):
    api, worker = roles
    job = gate.hold(api)
    worker.ask_to_stop()
    children(worker, "model_process")[0].terminate()  # As systemd would.
    eventually(lambda: api.workers("echo")[0]["state"] == "stopping")
    later = api.submit("later")
    assert api.job(job, wait=4)["status"] == "running"  # Longer than a lease, and than Ctrl-C waits.
    gate.open()
    assert worker.stop(patience=30) == 0
    assert [(x["status"], x["attempts"]) for x in map(api.job, (job, later))] == [("succeeded", 1), ("queued", 0)]


@pytest.mark.parametrize(
    ("drain_seconds", "signals"), [(0.5, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_a_stopped_worker_hands_its_job_back_at_no_cost(site, gate, drain_seconds, signals):
    site.values["drain_seconds"] = drain_seconds
    api = site.start_valkey().listen("api")
    worker = site.worker(api)
    job = gate.hold(api)
    for number in signals:
        worker.ask_to_stop(number)
        eventually(lambda: all(x["state"] == "stopping" for x in api.workers("echo")))
    assert worker.stop(patience=30) == 0
    assert (api.job(job)["status"], api.job(job)["attempts"], api.workers("echo")) == ("queued", 0, [])


def test_nothing_is_lost_when_redis_is_killed(roles, site, gate):
    api, worker = roles
    jobs = [gate.hold(api), *(api.submit(str(n)) for n in range(40))]
    site.valkey.process.stop()
    refused = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"text": "a"}]})
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")
    assert (api.get("/healthz").status_code, api.get("/readyz").status_code) == (200, 503)
    gate.open()
    site.valkey.keep_running()
    assert [api.finished(job)["result"]["seen"] for job in jobs] == [["gate"], *([str(n)] for n in range(40))]
    assert api.run("after")["status"] == "succeeded"
    assert worker.exit_code is None


def test_a_busy_worker_passes_the_backlog_to_another(roles, site, gate):
    api, _ = roles
    gate.hold(api)
    jobs = [api.submit(str(n)) for n in range(30)]
    second = site.worker(api)
    assert api.finished(jobs[-1])["result"]["pid"] == children(second, "model_process")[0].pid


def test_a_worker_that_cannot_load_says_why_and_fails_no_job(site):
    site.values["lease_seconds"] = 60
    api = site.start_valkey().listen("api")
    job = api.submit("a", model="broken")
    ended = site.command("worker", "--model", "broken")
    assert (ended.returncode, "the weights are bad" in ended.stderr) == (1, True)
    assert "the weights are bad" in api.job(job)["waiting"]


def test_a_missing_device_is_an_error(site):
    ended = site.start_valkey().command("worker", "--model", "echo", "--device", "cuda:99")
    assert (ended.returncode, "the device 'cuda:99'" in ended.stderr) == (1, True)
