"""A worker's room and commits, in cases that a whole worker cannot be steered into."""

from contextlib import ExitStack

import orjson
import pytest
from redis import TimeoutError

from framequeue.jobs.job import new_id
from framequeue.models import Params
from framequeue.store.records import Claim, NewJob
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt
from framequeue.workers.ledger import Ledger
from tests.support.servers import eventually

WINDOW = 16


@pytest.fixture
def queue(site):
    return Queue(site.start_valkey().settings)


@pytest.fixture
def ledger(queue):
    return Ledger(queue, ThreadGroup(lambda: None), WINDOW, lambda outcomes: None)


def hold(ledger, lane="live", line="", key="shop", cost=1):
    attempt = Attempt(Claim(new_id(), "token", cost, "t", b"", lane, 0, line, key), None, Params(), began=0)
    ledger.hold([attempt])
    return attempt


def test_long_videos_that_come_back_from_their_downloads_leave_room_for_live_jobs(ledger):
    with ExitStack() as downloads:
        for _ in range(4):
            downloads.enter_context(ledger.waiting(hold(ledger, "bulk", cost=WINDOW // 2)))
            ledger.set_aside()
        assert ledger.room == WINDOW
    assert (ledger.room, ledger.room + ledger.spare) == (-WINDOW, WINDOW // 2)


def test_a_key_with_many_lines_that_hang_is_passed_over_whole(ledger):
    with ExitStack() as downloads:
        for number in range(4 * WINDOW):
            assert ledger.set_aside().keys == set()
            downloads.enter_context(ledger.waiting(hold(ledger, line=f"batch_{number}")))
        assert (ledger.set_aside(), ledger.room) == ((set(), {"shop"}), WINDOW)
        assert not ledger.wait_until_idle(0)


def test_a_repeated_commit_keeps_the_result_of_a_job_that_was_archived_meanwhile(queue, ledger, monkeypatch):
    commit, discard, discarded = queue.records.commit, ledger._discard, []

    def commit_and_lose_the_reply(outcomes):
        commit(outcomes)
        assert queue.jobs.archive.make_room(1)
        monkeypatch.setattr(queue.records, "commit", commit)
        raise TimeoutError

    monkeypatch.setattr(queue.records, "commit", commit_and_lose_the_reply)
    monkeypatch.setattr(ledger, "_discard", lambda outcome: discarded.append(discard(outcome)))
    queue.submit([NewJob(new_id(), "t", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", "shop")])
    (claim,) = queue.records.claim("m", WINDOW, WINDOW).claims
    ledger.hold([attempt := Attempt(claim, None, Params(), results={0: orjson.dumps({"text": "x" * 70_000})})])
    ledger.end((attempt, "succeeded", b""))
    eventually(lambda: discarded)
    assert queue.blobs.exists(queue.jobs.get("shop", claim.id)["pointer"].decode())
