"""The job state machine, against a real Valkey."""

import time
from collections import Counter

import orjson
import pytest

from framequeue.schema.errors import JobError
from framequeue.schema.job import Failure, new_id
from framequeue.state import batches, fleet, jobs, retention
from framequeue.state.batches import Lease, LeaseLost
from framequeue.state.claims import Outcome, saved_pieces
from framequeue.state.encoding import encode_failure
from framequeue.state.jobs import NewJob
from tests.support.servers import eventually
from tests.support.state import Records, batch_lease

ERROR = b'{"code":"x","message":"y"}'


@pytest.fixture
def records(site):
    site.values.update(lease_seconds=0.001, retry_seconds=1e-6)
    return Records(site.start_valkey().settings)


def job(priority="live", cost=1, ttl=0, once="", digest=""):
    return NewJob(new_id(), "echo", "m", priority, cost, ttl, b"{}", b"{}", b"[]", once, digest)


def submit(records, **fields):
    return records.submit([job(**fields)])[0]


def claim(records, room=16):
    return records.claim("m", room, 16).claims


def reap(records):
    time.sleep(0.005)
    records.sweep()


def test_a_repeated_submit_queues_one_job(records):
    same = job()
    records.submit([same])
    (first,) = claim(records)
    records.submit([same])
    assert first.id == same.id
    assert claim(records) == []


def test_a_worker_that_lost_its_lease_cannot_commit(records):
    id = submit(records)
    (stale,) = claim(records)
    reap(records)
    (fresh,) = claim(records)
    assert records.renew([fresh, stale]) == [stale]
    assert records.commit([Outcome(stale, "stored", b"stale")]) == ["stale"]
    assert records.get(id)["status"] == b"running"
    for _ in range(2):  # The second is the same commit, sent again after a lost reply.
        assert records.commit([Outcome(fresh, "stored", b"fresh")]) == []
    assert records.get(id)["pointer"] == b"fresh"


def test_leases_that_lapse_while_redis_is_stalled_get_time_to_be_renewed(records, site):
    id = submit(records)
    claim(records)
    records.sweep(calm=0.5)
    site.redis().client_pause(600)
    records.sweep(calm=0.5)  # Sent in good time, and run after the stall.
    assert records.get(id)["status"] == b"running"
    eventually(lambda: records.sweep(calm=0.5))
    assert records.get(id)["status"] == b"queued"


def test_an_ended_job_never_changes(records):
    id = submit(records)
    (held,) = claim(records)
    records.commit([Outcome(held, "succeeded", b"{}")])
    before = records.get(id)
    records.commit([Outcome(held, ending, ERROR) for ending in ("failed", "retry", "released", "crashed_model")])
    records.cancel(id)
    reap(records)
    assert records.get(id) == before
    assert claim(records) == []


@pytest.mark.parametrize("ending", ["succeeded", "retry", "released"])
def test_cancel_beats_a_late_commit(records, ending):
    id = submit(records)
    (held,) = claim(records)
    records.cancel(id)
    records.commit([Outcome(held, ending, ERROR)])
    reap(records)
    assert records.get(id)["status"] == b"canceled"
    assert claim(records) == []


def test_a_deleted_job_is_not_brought_back(records):
    id = submit(records)
    (held,) = claim(records)
    records.run(retention.drop_hidden(records.run(retention.hide(id))))
    records.commit([Outcome(held, "succeeded", b"{}")])
    reap(records)
    assert records.get(id) is None


def test_claims_go_by_cost(records):
    for cost in (10, 10, 1):
        submit(records, cost=cost)
    claimed = records.claim("m", 16, 16)
    assert [x.cost for x in claimed.claims] == [8, 8]
    assert (claimed.room_needed, claimed.asleep) == (1, ["m"])


def test_live_jobs_go_first_and_bulk_does_not_starve(records):
    bulk = [submit(records, priority="bulk") for _ in range(3)]
    for _ in range(20):
        submit(records)
    order = [claim(records, room=1)[0].id for _ in range(23)]
    assert [order.index(id) for id in bulk] == [9, 19, 22]


def test_a_job_past_its_ttl_is_not_claimed(records):
    id = submit(records, ttl=1)
    assert claim(records) == []
    assert records.get(id)["status"] == b"expired"


def test_ttl_does_not_stop_a_running_job(records):
    id = submit(records, ttl=500_000)
    claim(records)
    time.sleep(0.6)
    records.sweep(calm=60)  # Its lease has lapsed too, and is not yet reaped.
    assert records.get(id)["status"] == b"running"


def test_lost_hosts_make_a_job_run_alone_and_in_the_end_fail(records):
    id = submit(records)
    costs = []
    while claims := claim(records):
        costs.append(claims[0].cost)
        reap(records)
    assert costs == [1, 1] + [16] * 8
    assert orjson.loads(records.get(id)["error"])["code"] == "worker_lost"


@pytest.mark.parametrize(("ending", "tries"), [("retry", 8), ("crashed_model", 3), ("crashed_decoder", 3)])
def test_tries_are_bounded(records, ending, tries):
    id = submit(records)
    while claims := claim(records):
        records.commit([Outcome(claims[0], ending, ERROR)])
        reap(records)
    record = records.get(id)
    assert (record["status"], int(record["attempts"]), record["error"]) == (b"failed", tries, ERROR)


def test_a_retry_waits_for_its_delay(site):
    site.values["retry_seconds"] = 1000
    records = Records(site.start_valkey().settings)
    submit(records)
    records.commit([Outcome(claim(records)[0], "retry", ERROR)])
    reap(records)
    assert claim(records) == []
    assert records.run(fleet.overview()).in_progress == 1


def test_a_job_that_is_handed_back_keeps_its_place_and_its_tries(records):
    first, _ = submit(records), submit(records)
    records.commit([Outcome(claim(records, room=1)[0], "released")])
    assert records.get(first)["attempts"] == b"0"
    assert claim(records, room=1)[0].id == first


def test_batches_and_bulk_jobs_share_by_cost_and_a_latecomer_has_no_credit(records):
    pictures = batch_lease(records, 200)
    for _ in range(5):
        claim(records)
    videos = batch_lease(records, 200, cost=8)
    for _ in range(50):
        submit(records, priority="bulk")
    served = Counter()
    while served.total() < 120:
        for taken in claim(records):
            served[taken.lane] += taken.cost
    assert served.keys() == {pictures.id, videos.id, "bulk"}
    assert max(served.values()) - min(served.values()) <= 8


def test_a_live_job_uses_the_spare_room_even_when_it_is_a_batchs_turn(records):
    batch_lease(records, 5, cost=8)
    for _ in range(12):
        submit(records)
    assert [x.lane for x in records.claim("m", 0, 16, spare=11).claims] == ["live"] * 11


def test_a_long_video_is_told_when_to_give_way(records):
    first = batch_lease(records, 1)
    (held,) = claim(records)
    assert records.save_pieces(held, {1: b"one"}, 10, {}) == "go"
    batch_lease(records, 1)
    assert records.save_pieces(held, {2: b"two"}, 10, {"model": 2}) == "share"
    records.run(batches.steer(first.id, "pause"))
    assert records.save_pieces(held, {}, 0, {"model": 2}) == "stop"
    reap(records)
    records.save_pieces(held, {3: b"from a worker that has lost it"}, 0, {})
    assert saved_pieces(records, held.id) == ({1: b"one", 2: b"two"}, {"model": 2})


def test_a_dispatcher_that_lost_its_batch_can_do_nothing_to_it(records):
    stale = batch_lease(records, 1)
    records.run(batches.end_all_leases())
    assert Lease.claim(records).id == stale.id
    for duty in (lambda: stale.collect(1), lambda: stale.feed("echo", []), lambda: stale.release("succeeded")):
        with pytest.raises(LeaseLost):
            duty()


@pytest.mark.parametrize("body", [encode_failure(JobError(404, "no face")), b'{"code":404,"message":"no face"}'])
def test_a_plug_ins_error_code_may_be_a_number(records, body):
    id = submit(records)
    records.commit([Outcome(claim(records)[0], "failed", body)])
    assert records.run(jobs.get(id)).error == Failure(code="404", message="no face")
