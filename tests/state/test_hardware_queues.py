"""Queues by hardware, and which weights may serve a model, against a real Valkey."""

import pytest

from framequeue.schema.job import new_id
from framequeue.schema.workers import WorkerInfo
from framequeue.state import fleet
from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from tests.support.servers import eventually
from tests.support.state import Records, backlog


@pytest.fixture
def records(site):
    site.values.update(lease_seconds=60, retry_seconds=1e-6)
    return Records(site.start_valkey().settings)


def submit(records, queue, priority="live", cost=1):
    return records.submit([NewJob(new_id(), "echo", queue, priority, cost, 0, b"{}", b"{}", b"[]", "", "")])[0]


def claimed(records, hardware, room=16, **options):
    return [claim.id for claim in records.claim("m", room, 16, hardware=hardware, **options).claims]


def worker(id, weights, **fields):
    return WorkerInfo(**{"id": id, "model": "m", "device": "cpu", "weights": weights, "state": "ready"} | fields)


def test_a_job_goes_only_to_the_hardware_that_it_asks_for(records):
    on_gpu, anywhere, on_neuron = (submit(records, queue) for queue in ("m@cuda", "m", "m@neuron"))
    assert [(x.hardware, x.queued) for x in records.run(fleet.overview()).queues] == [
        (None, 1),
        ("cuda", 1),
        ("neuron", 1),
    ]
    assert backlog(records) == 3
    assert records.get(on_gpu)["model"] == b"m"
    assert sorted(records.sweep()) == ["m", "m@cuda", "m@neuron"]
    assert claimed(records, "cuda") == [on_gpu, anywhere]
    assert claimed(records, "cpu") == []
    records.cancel(on_neuron)
    assert claimed(records, "neuron") == []


@pytest.mark.parametrize("ending", ["released", "retry", "suspected"])
def test_a_job_comes_back_to_its_own_queue(records, ending):
    id = submit(records, "m@cuda")
    records.commit([Outcome(records.claim("m", 16, 16, hardware="cuda").claims[0], ending, b"{}")])
    eventually(lambda: records.sweep() == ["m@cuda"])
    assert (claimed(records, "cpu"), claimed(records, "cuda")) == ([], [id])


def test_neither_queue_starves_the_other(records):
    ids = [submit(records, queue, "bulk") for queue in ("m", "m@cuda", "m@cuda", "m", "m", "m@cuda")]
    assert [id for _ in ids for id in claimed(records, "cuda", room=1)] == ids


def test_small_jobs_of_one_queue_leave_room_for_a_large_one_of_the_other(records):
    large, small = submit(records, "m", cost=8), submit(records, "m@cuda")
    waiting = records.claim("m", 4, 16, hardware="cuda")
    assert (waiting.claims, waiting.room_needed, waiting.asleep) == ([], 8, ["m", "m@cuda"])
    assert claimed(records, "cuda", room=9) == [large, small]


def test_a_live_job_passes_the_other_queues_bulk_work(records):
    submit(records, "m", "bulk")
    live = submit(records, "m@cuda")
    assert claimed(records, "cuda", room=0, spare=8) == [live]


def test_other_weights_get_no_job_until_the_last_holder_has_left(records):
    first, second, other = worker("1", "a"), worker("2", "a", device="cuda:0"), worker("3", "b")
    id = submit(records, "m")
    assert [records.run(fleet.announce(x)).weights for x in (first, second, other)] == ["a"] * 3
    records.run(fleet.announce(first, leaving=True))
    assert (records.run(fleet.announce(other)).weights, claimed(records, "cpu", weights="b")) == ("a", [])
    records.run(fleet.announce(second, leaving=True))
    assert (records.run(fleet.announce(other)).weights, claimed(records, "cpu", weights="b")) == ("b", [id])


def test_a_worker_that_wakes_after_its_weights_were_replaced_gets_no_job(records, site):
    Records(site.settings.model_copy(update={"lease_seconds": 1e-6})).run(fleet.announce(worker("frozen", "a")))
    assert records.run(fleet.announce(worker("new", "b"))).weights == "b"
    submit(records, "m")
    assert claimed(records, "cpu", weights="a") == []


def test_each_job_is_counted_once_by_how_it_ended(records):
    canceled, *_ = (submit(records, queue) for queue in ("m", "m", "m", "m@cuda"))
    records.cancel(canceled)
    good, better, bad = records.claim("m", 16, 16, hardware="cuda").claims
    outcomes = [Outcome(x, "succeeded", b"{}") for x in (good, better)]
    outcomes.append(Outcome(bad, "failed", b'{"code":"truncated","message":"cut"}'))
    for _ in range(2):
        records.commit(outcomes)
    assert {tuple(dict(x).values()) for x in records.run(fleet.totals()).ended} == {
        ("m", "succeeded", "", 2),
        ("m", "failed", "truncated", 1),
        ("m", "canceled", "", 1),
    }
