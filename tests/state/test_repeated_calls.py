"""Redis runs a command, its reply is lost, and the command is sent again: for webhooks, retention and keys."""

import asyncio
from datetime import UTC, datetime

import pytest
import redis

from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.schema.keys import KeyRequest
from framequeue.schema.webhooks import Try
from framequeue.state import jobs, keys, quota, retention, webhooks
from framequeue.state.keys import digest
from framequeue.state.quota import Quota
from framequeue.state.webhooks import SenderRoom, Tried
from framequeue.tasks.archive import Archive
from framequeue.tasks.queue import Queue
from tests.support.receivers import end_jobs
from tests.support.servers import Site
from tests.support.state import Records

HOOK = "http://receiver.example/"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("repeats")).start_valkey() as site:
        yield site


@pytest.fixture
def records(shared):
    shared.redis().flushdb()
    return Records(shared.settings)


@pytest.fixture
def other(shared, records):
    """Another process."""
    return Records(shared.settings)


@pytest.fixture
def archive(shared, records):
    return Archive(records, Queue(shared.settings).blobs)


@pytest.fixture
def lose_reply(records, monkeypatch):
    """Of the next calls of this operation. `meanwhile` runs before each is sent again."""
    send, losses = records.client._send_command_parse_response, []

    def send_and_lose(connection, name, *arguments, **options):
        reply = send(connection, name, *arguments, **options)
        if losses and name == "EVALSHA" and losses[0][0] in arguments:
            losses.pop(0)[1]()
            raise redis.ConnectionError("the reply is lost")
        return reply

    monkeypatch.setattr(records.client, "_send_command_parse_response", send_and_lose)
    yield lambda operation, meanwhile=lambda: None: losses.append((operation, meanwhile))
    assert not losses


def exchange(records, tried=(), room=100, token=None):
    return records.run(webhooks.exchange("sender", token or new_id(), tried, SenderRoom(room, {}, {}, 4), 60, 3600))


def ended(taken, outcome):
    return [Tried(due, outcome, Try(at=datetime.now(UTC), seconds=0), 600) for due in taken]


def statuses(records):
    return [(x.status, x.try_count) for x in records.run(webhooks.page("operator", None, "", 100)).deliveries]


def test_taking_deliveries(records, lose_reply):
    end_jobs(records, [HOOK] * 6)
    lose_reply("exchange_deliveries")
    first = exchange(records)
    for _ in range(2):
        lose_reply("exchange_deliveries")
    with pytest.raises(redis.ConnectionError):
        exchange(records, ended(first, "rejected"), token="second")
    second = exchange(records, ended(first, "rejected"), token="second")
    assert (len(first), len(second), exchange(records, ended(second, "delivered"))) == (4, 2, [])
    assert sorted(statuses(records)) == [("delivered", 1)] * 2 + [("pending", 1)] * 4


def test_noting_a_try_does_not_undo_a_replay(records, other, lose_reply):
    end_jobs(records, [HOOK])
    (due,) = exchange(records)
    lose_reply("exchange_deliveries", lambda: other.run(webhooks.replay("operator", due.id)))
    exchange(records, ended([due], "delivered"), room=0)
    assert statuses(records) == [("pending", 1)]


def test_replays(records, other, lose_reply):
    async def run_async(operation):
        return records.run(operation)

    end_jobs(records, [HOOK] * 3)
    exchange(records, ended(taken := exchange(records), "rejected"))
    lose_reply("replay_failures", lambda: exchange(other, ended(exchange(other), "delivered")))
    records.run_async = run_async
    assert asyncio.run(webhooks.replay_failures(records, "operator", datetime.fromtimestamp(0, UTC))) == 3
    lose_reply("replay_delivery", lambda: exchange(other, ended(exchange(other), "delivered")))
    records.run(webhooks.replay("operator", taken[0].id))
    assert sorted(statuses(records)) == [("delivered", 2), ("delivered", 2), ("delivered", 3)]


def test_rotating_a_secret(records, other, lose_reply):
    newer = []
    lose_reply("signing_secrets", lambda: newer.extend(other.run(webhooks.signing_secrets("ann", rotate_after=0))))
    records.run(webhooks.signing_secrets("ann", rotate_after=0))
    assert records.run(webhooks.signing_secrets("ann")) == newer


def test_archiving_a_pack_that_is_restored_meanwhile(records, other, archive, lose_reply):
    ids = end_jobs(records, ["", ""])
    lose_reply("add_pack", lambda: Archive(other, archive._blobs).restore_job("operator", min(ids)))
    archive.make_room(1)
    assert all(archive.find("operator", id).status == "succeeded" for id in ids)


@pytest.mark.parametrize("operation", ["restore_pack", "hide_job", "drop_hidden_jobs"])
def test_deleting_a_job(records, other, archive, lose_reply, operation):
    gone, kept = end_jobs(records, ["", ""])
    archive.make_room(1)
    lose_reply(operation, lambda: other.run(retention.drop_hidden([other.run(jobs.get(gone)) or record])))
    record = archive.find("operator", gone)
    assert archive.restore_job("operator", gone)
    records.run(retention.drop_hidden(records.run(retention.hide(gone)) or []))
    assert [x.id for x in records.newest(10)] == [kept]
    assert records.client.get("fq:ended:bytes") == records.get(kept)["bytes"]


def test_expiring(records, lose_reply):
    ids = end_jobs(records, ["", ""])
    lose_reply("expire_records")
    assert {record.id for record in records.run(retention.expire(0, 10)).hidden} == ids


def test_marking_a_file_as_gone(records, lose_reply):
    lose_reply("mark_file_gone")
    assert records.run(retention.mark_gone("uploads/a", 0))
    assert not records.run(retention.use_file("uploads/a", new_id()))


def test_reserving_bytes(records, lose_reply):
    reserve = Quota("ann", 100).reserve
    for name, instead_of in (("request", ""), ("uploads/a", "request")):
        lose_reply("reserve_bytes")
        assert records.run(reserve(name, 70, 60, instead_of=instead_of)) == 70
    assert records.run(reserve("another", 1, 60, ahead=100)) == 30
    lose_reply("release_bytes")
    records.run(quota.release("another"))
    assert records.run(reserve("a third", 1, 60, ahead=100)) == 30


def test_making_a_key(records, lose_reply):
    lose_reply("create_key")
    secret = records.run(keys.create(KeyRequest(name="ann"))).secret
    assert records.run(keys.by_name())["ann"].digest == digest(secret.encode())
    with pytest.raises(JobError, match="there is a key ann"):
        records.run(keys.create(KeyRequest(name="ann")))


def test_replacing_and_revoking_undo_nothing_that_came_in_between(records, other, lose_reply):
    records.run(keys.create(KeyRequest(name="ann")))
    lose_reply("create_key", lambda: other.run(keys.revoke("ann")))
    records.run(keys.create(KeyRequest(name="ann"), replace=True))
    assert records.run(keys.by_name())["ann"].revoked_at

    lose_reply("revoke_key", lambda: other.run(keys.create(KeyRequest(name="ann", max_queued=5), replace=True)))
    records.run(keys.revoke("ann"))
    assert records.run(keys.valid("ann")).max_queued == 5
