"""The job state machine on a real Valkey, under any order of calls, repeats of calls, and lapses of time."""

from unittest.mock import patch

import orjson
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from redis.exceptions import OutOfMemoryError

from framequeue.schema.job import new_id
from framequeue.schema.keys import OPERATOR
from framequeue.state import retention
from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from framequeue.storage.blobs import Blobs
from framequeue.tasks.archive import Archive
from tests.support.effort import examples
from tests.support.state import Records

pytestmark = pytest.mark.generated

WINDOW = 8
FOREVER = 10**12
LINES = ("live", "bulk", "live:operator:web", "bulk:operator:web")
INDEXES = {f"fq:pending:m:{line}": b"queued" for line in LINES} | {"fq:delayed": b"queued", "fq:leases": b"running"}
# The statuses that each way of ending an attempt may lead to.
ENDINGS = {"succeeded": {b"succeeded"}, "stored": {b"succeeded"}, "failed": {b"failed"}}
ENDINGS |= {ending: {b"queued", b"failed"} for ending in ("retry", "crashed_decoder", "crashed_model")}
ENDINGS |= {ending: {b"queued"} for ending in ("suspected", "released", "postponed")}

any_one = st.integers(0, 40)
twice = st.sampled_from([1, 2])  # A call whose reply was lost is sent again.


def pick(items, number):
    """Mostly a recent one."""
    return list(items)[-1 - number % len(items)]


class Machine(RuleBasedStateMachine):
    """It has no model of the queue: only what it was told, and the rules that must hold whatever came before."""

    def __init__(self, records, blobs):
        super().__init__()
        self.records, self.redis, self.archive = records, records.client, Archive(records, blobs)
        self.redis.config_set("maxmemory", 0)
        self.redis.flushall()
        self.is_full = False
        self.accepted, self.first_with_key, self.final = {}, {}, {}
        self.claims, self.holders = [], {}

    @initialize(jobs=st.integers(0, 6))
    def start_with_work_in_hand(self, jobs):
        for _ in range(jobs):
            self.submit("live", 1, 0, "", "", "", "", 1)
        self.claim(WINDOW // 2, 1)

    @rule(
        priority=st.sampled_from(["live", "bulk"]),
        cost=st.sampled_from([1, 1, 3, 20]),
        ttl=st.sampled_from([0, FOREVER]),
        once=st.sampled_from(["", "", "a", "b"]),
        digest=st.sampled_from(["x", "y"]),
        webhook=st.sampled_from(["", "http://receiver.invalid/"]),  # Nothing here sends it.
        origin=st.sampled_from(["", "web"]),
        times=twice,
    )
    def submit(self, priority, cost, ttl, once, digest, webhook, origin, times):
        job = NewJob(new_id(), "t", "m", priority, cost, ttl, b"{}", b"{}", b"[]", once, digest, webhook=webhook)
        job = job._replace(origin=origin)
        if self.is_full:
            with pytest.raises(OutOfMemoryError):
                self.records.submit([job])
            assert self.records.get(job.id) is None
            return
        first = self.first_with_key.setdefault(once, job) if once else job
        for _ in range(times):
            assert self.records.submit([job]) == [first.id if first.digest == digest else "idempotency_key_reused"]
        self.accepted.setdefault(first.id, first)

    @rule(room=st.integers(0, WINDOW), times=twice)
    def claim(self, room, times):
        run = self.records.run
        with patch.object(self.records, "run", lambda *call: [run(*call) for _ in range(times)][-1]):
            claims = self.records.claim("m", room, WINDOW).claims
        assert sum(claim.cost for claim in claims) <= room
        for claim in claims:
            assert claim.id in self.accepted and claim.id not in self.holders and claim.id not in self.final
            self.holders[claim.id] = claim
        self.claims += claims

    @precondition(lambda self: self.claims)
    @rule(number=any_one, ending=st.sampled_from(list(ENDINGS)), times=twice)
    def commit(self, number, ending, times):
        self.end_attempt(pick(self.claims, number), ending, times)

    def end_attempt(self, claim, ending, times):
        body = orjson.dumps({"code": "x", "message": claim.token})
        for _ in range(times):
            before = self.records.get(claim.id)
            unused = self.records.commit([Outcome(claim, ending, body)])
            after = self.records.get(claim.id)
            if self.holders.get(claim.id) == claim:
                del self.holders[claim.id]
                assert after["status"] in ENDINGS[ending]
                assert after["status"] == b"queued" or body in map(after.get, ("outcome", "pointer", "error"))
            else:
                assert after == before
            assert bool(unused) == (ending == "stored" and (after or {}).get("pointer") != body)

    @rule()
    def renew(self):
        assert self.records.renew(self.claims) == [x for x in self.claims if self.holders.get(x.id) != x]

    @precondition(lambda self: self.holders)
    @rule(number=any_one, renewed=st.booleans(), taken_over=st.booleans(), late=st.sampled_from([None, *ENDINGS]))
    def lease_lapses(self, number, renewed, taken_over, late):
        claim = pick(self.holders.values(), number)
        self.make_due("fq:leases", claim.id)
        if renewed:
            assert self.records.renew([claim]) == []
        else:
            del self.holders[claim.id]
        self.records.sweep()
        if taken_over:
            self.claim(WINDOW, 1)
        if late:
            self.end_attempt(claim, late, 1)

    @rule(index=st.sampled_from(["fq:delayed", "fq:deadlines"]))
    def time_passes(self, index):
        for id in (due := self.redis.zrange(index, 0, -1)):
            self.make_due(index, id)
        self.records.sweep()
        assert all(self.records.get(id.decode())["status"] in (b"queued", b"expired") for id in due)
        assert self.redis.zcard(index) == 0

    def make_due(self, index, id):
        """Redis's clock cannot be moved on, so the moment is moved back."""
        self.redis.eval("#!lua flags=allow-oom\nredis.call('ZADD', KEYS[1], 'XX', 0, ARGV[1])", 1, index, id)

    @precondition(lambda self: self.accepted)
    @rule(number=any_one)
    def cancel(self, number):
        id = pick(self.accepted, number)
        record = self.records.cancel(id) or self.archive.find(OPERATOR, id)
        assert record.status == (self.final[id].status if id in self.final else "canceled")
        self.holders.pop(id, None)

    @precondition(lambda self: self.accepted)
    @rule(number=any_one)
    def delete(self, number):
        job = self.accepted.pop(pick(self.accepted, number))
        assert self.archive.restore_job(OPERATOR, job.id)
        self.records.run(retention.drop_hidden(self.records.run(retention.hide(job.id))))
        assert (left := self.archive.find(OPERATOR, job.id)) is None or (left.deleted and job.webhook)
        self.holders.pop(job.id, None)
        self.first_with_key.pop(job.idempotency_key, None)

    @precondition(lambda self: self.final)
    @rule()
    def move_ended_jobs_to_the_store(self):
        self.archive.make_room(1)

    @precondition(lambda self: self.accepted or self.is_full)
    @rule()
    def fill_or_free_redis(self):
        self.is_full = not self.is_full
        self.redis.config_set("maxmemory", int(self.is_full))

    @invariant()
    def each_job_is_in_one_place_and_ends_once(self):
        placed = [(id.decode(), status) for index, status in INDEXES.items() for id in self.redis.zrange(index, 0, -1)]
        records = {id: self.archive.find(OPERATOR, id) for id in self.accepted}
        unfinished = {id: x.status.encode() for id, x in records.items() if not x.finished}
        assert sorted(placed) == sorted(unfinished.items())
        assert {id for id, status in placed if status == b"running"} == self.holders.keys()
        assert int(self.redis.hget("fq:unfinished", OPERATOR) or 0) == len(unfinished)
        told = [self.redis.hget(key, "subject").decode() for key in self.redis.keys("fq:delivery:*")]
        for id, record in records.items():
            assert told.count(id) == bool(self.accepted[id].webhook and id not in unfinished)
            if id in self.final or id not in unfinished:
                assert self.final.setdefault(id, record) == record

    def teardown(self):
        """From any state, working workers end every job."""
        self.time_passes("fq:delayed")
        while claims := self.records.claim("m", WINDOW, WINDOW).claims + list(self.holders.values()):
            self.records.commit([Outcome(claim, "succeeded", b"{}") for claim in claims])
            self.holders.clear()
        assert all(self.archive.find(OPERATOR, id).finished for id in self.accepted)


def test_every_accepted_job_ends_exactly_once(site):
    site.values.update(lease_seconds=10_000, retry_seconds=10_000)
    records, blobs = Records(site.start_valkey().settings), Blobs(site.settings)
    blobs.set_up(is_new=True)
    records.client.config_set("appendfsync", "no")
    run_state_machine_as_test(lambda: Machine(records, blobs), settings=examples(30, stateful_step_count=50))
