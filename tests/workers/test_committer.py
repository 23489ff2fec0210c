"""Commits, in cases that a whole worker cannot be steered into."""

import threading

import orjson
import pytest
from redis import TimeoutError

from framequeue.models import Params
from framequeue.schema.job import new_id
from framequeue.state import jobs
from framequeue.state.jobs import NewJob
from framequeue.tasks.queue import Queue
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Assembly, Attempt, Conclusion
from framequeue.workers.committer import Committer
from framequeue.workers.room import Room
from tests.support.servers import eventually
from tests.support.state import Records

WINDOW = 16


class Rig:
    def __init__(self, site):
        self.queue, self.records = Queue(site.start_valkey().settings), Records(site.settings)
        self.room, self.committed = Room(WINDOW), []
        self.committer = Committer(self.queue, self.room, ThreadGroup(lambda: None), self.committed.extend)

    def succeeded(self, length):
        """A claimed job, and its conclusion."""
        self.records.submit([NewJob(new_id(), "t", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", "shop")])
        (claim,) = self.records.claim("m", WINDOW, WINDOW).claims
        results = {0: orjson.dumps({"text": "x" * length})}
        return claim.id, Conclusion.succeeded(Assembly(Attempt(claim, None, Params()), [], results=results))


@pytest.fixture
def rig(site):
    return Rig(site)


def test_a_stalled_store_holds_up_only_large_results_and_they_take_room(rig, monkeypatch):
    put, stalled = rig.queue.blobs.put, threading.Event()
    monkeypatch.setattr(rig.queue.blobs, "put", lambda *arguments: stalled.wait() and put(*arguments))
    (large, first), (small, second) = rig.succeeded(70_000), rig.succeeded(1)
    rig.committer.add([first, second])
    assert ([x.claim.id for x in eventually(lambda: rig.committed)], rig.room.free) == ([small], WINDOW - 1)
    stalled.set()
    eventually(lambda: len(rig.committed) == 2 and rig.room.free == WINDOW)
    assert rig.queue.blobs.exists(rig.records.run(jobs.get(large)).pointer)


def test_the_stored_result_of_a_canceled_job_is_removed(rig):
    id, conclusion = rig.succeeded(70_000)
    rig.records.cancel(id)
    rig.committer.add([conclusion])
    (outcome,) = eventually(lambda: rig.committed)
    eventually(lambda: not rig.queue.blobs.exists(outcome.body.decode()))
    assert (outcome.ending, rig.records.run(jobs.get(id)).status) == ("stored", "canceled")


def test_a_repeated_commit_keeps_the_result_of_a_job_that_was_archived_meanwhile(rig, monkeypatch):
    run, discard, discarded = rig.queue.state.run, rig.committer._discard, []

    def commit_and_lose_the_reply(operation):
        run(operation)
        monkeypatch.setattr(rig.queue.state, "run", run)
        assert rig.queue.archive.make_room(1)
        raise TimeoutError

    monkeypatch.setattr(rig.queue.state, "run", commit_and_lose_the_reply)
    monkeypatch.setattr(rig.committer, "_discard", lambda *arguments: discarded.append(discard(*arguments)))
    id, conclusion = rig.succeeded(70_000)
    rig.committer.add([conclusion])
    eventually(lambda: discarded)
    assert rig.queue.blobs.exists(rig.queue.archive.find("shop", id).pointer)
