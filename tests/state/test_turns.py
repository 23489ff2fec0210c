"""Whose job a claim gives, and what a repeated call does, against a real Valkey."""

from collections import Counter

import pytest
from redis import TimeoutError

from framequeue.schema.job import new_id
from framequeue.state import fleet
from framequeue.state.claims import Outcome
from framequeue.state.jobs import Accepted, NewJob
from framequeue.state.jobs import submit as submit_jobs
from tests.support.servers import Site
from tests.support.state import Records, backlog, batch_lease


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("turns"), lease_seconds=60).start_valkey() as site:
        yield site.settings


@pytest.fixture
def records(settings):
    (records := Records(settings)).client.flushall()
    return records


def submit(records, key, count=1, priority="live", queue="m", cost=1):
    jobs = [NewJob(new_id(), "echo", queue, priority, cost, 0, b"{}", b"{}", b"[]", "", "", key) for _ in range(count)]
    return records.submit(jobs)


def claimed(records, room, **options):
    return [claim.id for claim in records.claim("m", room, 16, **options).claims]


def batch_of(records, key, items, cost=1):
    lease = batch_lease(records, items, cost)
    records.client.hset(f"fq:batch:{lease.id}", "key", key)
    return lease


@pytest.mark.parametrize("priority", ["live", "bulk"])
@pytest.mark.parametrize("floods_queue", ["m", "m@cuda"])
def test_a_lone_job_goes_next_behind_other_keys_floods(records, priority, floods_queue):
    flood = submit(records, "a", 100, priority, floods_queue)
    submit(records, "operator", 100, priority, floods_queue)
    order = claimed(records, 16, hardware="cuda")
    lone = submit(records, "z", 1, priority)
    assert claimed(records, 1, hardware="cuda") == lone
    while more := claimed(records, 16, hardware="cuda"):
        order += more
    assert (len(order), [id for id in order if id in flood]) == (200, flood)


def test_keys_share_by_cost_and_save_up_no_turns(records):
    submit(records, "pictures", 200)
    for _ in range(5):
        claimed(records, 16)
    videos = submit(records, "videos", 20, cost=8)
    costs = [8 if id in videos else -1 for _ in range(8) for id in claimed(records, 16)]
    assert len(costs) > 40 and all(abs(sum(costs[:end])) <= 9 for end in range(len(costs)))


def test_a_key_that_sends_one_job_at_a_time_does_not_starve_another(records):
    steady, order = submit(records, "steady", 10), []
    for _ in range(20):
        submit(records, "eager")
        order += claimed(records, 1)
    assert [id for id in order if id in steady] == steady


def test_a_key_with_many_batches_is_one_key(records):
    many = [batch_of(records, "many", 30).id for _ in range(5)]
    submit(records, "many", 30, "bulk")
    claimed(records, 12)
    one = batch_of(records, "one", 100).id
    served = Counter(claim.lane for _ in range(6) for claim in records.claim("m", 16, 16).claims)
    assert served == {one: 48, "bulk": 8} | dict.fromkeys(many, 8)


def test_a_long_video_gives_way_to_another_keys_live_job(records):
    batch_of(records, "films", 1)
    (held,) = records.claim("m", 16, 16).claims
    assert records.save_pieces(held, {1: b"one"}, 10, {}) == "go"
    submit(records, "shop")
    assert records.save_pieces(held, {2: b"two"}, 10, {}) == "share"


def test_every_keys_jobs_count_in_the_backlog_and_leave_nothing_behind(records):
    ids = submit(records, "a", 2) + submit(records, "b", 1, "bulk")
    (queue,) = records.run(fleet.overview()).queues
    assert (queue.queued, queue.live_age > 0, records.sweep()) == (3, True, ["m"])
    for id in ids:
        records.cancel(id)
    assert (claimed(records, 16), records.sweep(), records.client.keys("fq:[pl][ea]n*")) == ([], [], [])


def test_what_0_4_0_left_queued_goes_on(records):
    """It had one set for all keys' live jobs and one for their bulk jobs, and scored lanes by all that they had had."""
    redis, old = records.client, {name: new_id() for name in ("live", "bulk", "canceled", "backing off", "running")}
    common = {"v": 1, "task": "echo", "model": "m", "cost": 1, "spec": "{}", "metadata": "{}", "blobs": "[]"}
    common |= {"status": "queued", "created": 10**15, "attempts": 0, "key": "shop"}
    for name, id in old.items():
        redis.hset(f"fq:job:{id}", mapping=common | {"priority": "bulk" if name == "bulk" else "live"})
    redis.zadd("fq:pending:m:live", {old["live"]: 10**15, old["canceled"]: 10**15})
    redis.zadd("fq:pending:m:bulk", {old["bulk"]: 10**15})
    redis.zadd("fq:delayed", {old["backing off"]: 0})
    redis.hset(f"fq:job:{old['running']}", mapping={"status": "running", "token": "dead"})
    redis.zadd("fq:leases", {old["running"]: 0})
    redis.hset("fq:unfinished", "shop", len(old))
    batch = batch_of(records, "shop", 2).id
    redis.zadd("fq:lanes:m", {"bulk": 5_000_000, batch: 5_000_008})

    new = submit(records, "shop") + submit(records, "shop", 1, "bulk")
    records.cancel(old.pop("canceled"))
    records.sweep()
    assert backlog(records) == 8
    claims = records.claim("m", 16, 16).claims
    assert sorted(x.id for x in claims if x.lane != batch) == sorted([*old.values(), *new])
    records.commit([Outcome(claim, "succeeded", b"{}") for claim in claims])
    assert (len(claims), redis.hget("fq:unfinished", "shop"), redis.keys("fq:pending:*")) == (8, b"0", [])


def with_lost_reply(records, call):
    """Makes the call, and gives the arguments with which Redis ran it."""
    run, sent = records.run, []

    def run_and_lose(*arguments):
        run(*arguments)
        sent.extend(arguments)
        raise TimeoutError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(records, "run", run_and_lose)
        call()
    return sent


def test_a_claim_whose_reply_was_lost_gives_the_same_jobs_again(records):
    first, canceled, third, fourth, last = submit(records, "shop", 5)
    with_lost_reply(records, lambda: claimed(records, 3))
    late = with_lost_reply(records, lambda: claimed(records, 3))
    records.cancel(canceled)
    claims = records.claim("m", 3, 16).claims
    assert [x.id for x in claims] == [first, third]
    assert records.renew(claims) == []
    assert [records.get(x.id)["attempts"] for x in claims] == [b"1", b"1"]
    records.run(*late)  # A copy that was held up on its way.
    assert claimed(records, 1) == [fourth]
    records.run(*late)
    assert records.get(last)["status"] == b"queued"


def test_repeated_segments_are_charged_once(records):
    video = batch_of(records, "films", 2)
    (held,) = records.claim("m", 1, 16).claims
    submit(records, "shop", 50, "bulk")
    for _ in range(3):
        records.save_pieces(held, {1: b"one"}, 5, {})
    assert [x.lane for x in records.claim("m", 16, 16).claims].index(video.id) == 6


def test_a_repeated_submit_does_not_pass_for_a_new_job(records):
    job = NewJob(new_id(), "echo", "m", "live", 1, 0, b"{}", b"{}", b"[]", "once", "digest")
    records.submit([job])
    assert records.run(submit_jobs([job]))[0] == [Accepted(job.id, None)]
