"""Redis runs a command, its reply is lost, and the command is sent again: for webhooks, retention and keys."""

from datetime import UTC, datetime

import pytest
import redis

from framequeue.jobs.errors import JobError
from framequeue.jobs.job import new_id
from framequeue.jobs.keys import KeyRequest
from framequeue.jobs.webhooks import Try
from framequeue.store.keys import digest
from framequeue.store.quota import Quota
from framequeue.store.webhooks import Tried
from framequeue.tasks.queue import Queue
from tests.support.receivers import end_jobs
from tests.support.servers import Site

HOOK = "http://receiver.example/"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("repeats")).start_valkey() as site:
        yield site


@pytest.fixture
def queue(shared):
    shared.redis().flushdb()
    return Queue(shared.settings)


@pytest.fixture
def other(shared, queue):
    """Another process."""
    return Queue(shared.settings)


@pytest.fixture
def lose_reply(queue, monkeypatch):
    """Of the next writes that have this argument. `meanwhile` runs before each is sent again."""
    client, losses = queue.records.redis, []
    send = client._send_command_parse_response

    def send_and_lose(connection, name, *arguments, **options):
        reply = send(connection, name, *arguments, **options)
        if losses and name in ("EVALSHA", "HSET", "HSETNX") and losses[0][0] in arguments:
            losses.pop(0)[1]()
            raise redis.ConnectionError("the reply is lost")
        return reply

    monkeypatch.setattr(client, "_send_command_parse_response", send_and_lose)
    yield lambda argument, meanwhile=lambda: None: losses.append((argument, meanwhile))
    assert not losses


def exchange(queue, tried=(), room=100):
    return queue.webhooks.exchange(tried, room, {}, {}, 4, 60, 3600)


def ended(taken, outcome):
    return [Tried(due, outcome, Try(at=datetime.now(UTC), seconds=0), 600) for due in taken]


def statuses(queue):
    return [(x.status, x.try_count) for x in queue.webhooks.page("operator", None, "", 100).deliveries]


def test_taking_deliveries(queue, lose_reply):
    end_jobs(queue.records, [HOOK] * 6)
    lose_reply("exchange_deliveries")
    first = exchange(queue)
    for _ in range(2):
        lose_reply("exchange_deliveries")
    with pytest.raises(redis.ConnectionError):
        exchange(queue, ended(first, "rejected"))
    second = exchange(queue, ended(first, "rejected"))
    assert (len(first), len(second), exchange(queue, ended(second, "delivered"))) == (4, 2, [])
    assert sorted(statuses(queue)) == [("delivered", 1)] * 2 + [("pending", 1)] * 4


def test_noting_a_try_does_not_undo_a_replay(queue, other, lose_reply):
    end_jobs(queue.records, [HOOK])
    (due,) = exchange(queue)
    lose_reply("exchange_deliveries", lambda: other.webhooks.replay("operator", due.id))
    exchange(queue, ended([due], "delivered"), room=0)
    assert statuses(queue) == [("pending", 1)]


def test_replays(queue, other, lose_reply):
    end_jobs(queue.records, [HOOK] * 3)
    exchange(queue, ended(taken := exchange(queue), "rejected"))
    lose_reply("replay_failures", lambda: exchange(other, ended(exchange(other), "delivered")))
    assert queue.webhooks.replay_failures("operator", datetime.fromtimestamp(0, UTC)) == 3
    lose_reply("replay_delivery", lambda: exchange(other, ended(exchange(other), "delivered")))
    queue.webhooks.replay("operator", taken[0].id)
    assert sorted(statuses(queue)) == [("delivered", 2), ("delivered", 2), ("delivered", 3)]


def test_rotating_a_secret(queue, other, lose_reply):
    newer = []
    lose_reply("signing_secrets", lambda: newer.extend(other.webhooks.secrets("ann", rotate_after=0)))
    queue.webhooks.secrets("ann", rotate_after=0)
    assert queue.webhooks.secrets("ann") == newer


def test_archiving_a_pack_that_is_restored_meanwhile(queue, other, lose_reply):
    ids = end_jobs(queue.records, ["", ""])
    lose_reply("archive", lambda: other.jobs.archive.restore(other.records.redis.zrange("fq:packs", 0, 0)[0].decode()))
    queue.jobs.archive.make_room(1)
    assert all(queue.jobs.get("operator", id)["status"] == b"succeeded" for id in ids)


@pytest.mark.parametrize("operation", ["restore", "hide", "drop_hidden"])
def test_deleting_a_job(queue, other, lose_reply, operation):
    gone, kept = end_jobs(queue.records, ["", ""])
    queue.jobs.archive.make_room(1)
    lose_reply(operation, lambda: other.records.run("drop_hidden", gone))
    assert queue.jobs.delete("operator", gone)
    assert list(queue.jobs.page("operator", "", 10, "", "", "")[0]) == [kept]
    assert queue.records.redis.get("fq:ended:bytes") == queue.records.get(kept)["bytes"]


def test_retiring(queue, lose_reply):
    ids = end_jobs(queue.records, ["", ""])
    lose_reply("retire")
    assert {id.decode() for id, _ in queue.records.run("retire", 0, 10)[0]} == ids


def test_condemning_a_file(queue, lose_reply):
    lose_reply("condemn_file")
    assert queue.records.run("condemn_file", "uploads/a", 0)
    assert not queue.records.run("use_file", "uploads/a", new_id())


def test_holding_bytes(queue, lose_reply):
    quota = Quota(queue.records, "ann", 100)
    for name, instead_of in (("request", ""), ("uploads/a", "request")):
        lose_reply("hold_bytes")
        assert quota.hold(name, 70, instead_of=instead_of) == 70
    assert quota.hold("another", 1, ahead=100) == 30
    lose_reply("release_bytes")
    quota.release("another")
    assert quota.hold("a third", 1, ahead=100) == 30


def test_making_a_key(queue, lose_reply):
    lose_reply("ann")
    secret = queue.keys.create(KeyRequest(name="ann")).secret
    assert queue.keys.all()["ann"].digest == digest(secret.encode())
    with pytest.raises(JobError, match="there is a key ann"):
        queue.keys.create(KeyRequest(name="ann"))


def test_replacing_and_revoking_undo_nothing_that_came_in_between(queue, other, lose_reply):
    queue.keys.create(KeyRequest(name="ann"))
    lose_reply("ann", lambda: other.keys.revoke("ann"))
    queue.keys.create(KeyRequest(name="ann"), replace=True)
    assert queue.keys.all()["ann"].revoked_at

    lose_reply("ann", lambda: other.keys.create(KeyRequest(name="ann", max_queued=5), replace=True))
    queue.keys.revoke("ann")
    assert queue.keys.live("ann").max_queued == 5
