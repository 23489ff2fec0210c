"""Any call may come twice, since its reply may be lost."""

import pytest

from framequeue import Client
from framequeue.client.operations import Operations
from framequeue.schema.errors import JobError
from framequeue.state.batches import Lease, NewItem, get, steer
from framequeue.state.claims import Outcome
from tests.support.batches import fill
from tests.support.state import Records


class Repeating(Records):
    """Sends every call twice, as redis-py does after a broken connection. `meanwhile` runs in between, once."""

    meanwhile = None

    def run(self, *arguments):
        super().run(*arguments)
        meanwhile, self.meanwhile = self.meanwhile, None
        if meanwhile:
            meanwhile()
        return super().run(*arguments)


@pytest.fixture
def records(site):
    return Records(site.start_valkey().settings)


@pytest.fixture
def twice(site, records):
    return Repeating(site.settings)


def test_a_dispatcher_that_repeats_every_call_gets_each_item_once(records, twice):
    assert [twice.create_batch(id) for id in ("batch_1", "batch_2")] == ["batch_1", "batch_2"]
    lease, other = Lease.claim(twice), Lease.claim(twice)
    assert (lease.id, other and other.id, Lease.claim(twice)) == ("batch_1", "batch_2", None)

    ids = [f"item{number}" for number in range(5)]
    lease.feed("echo", [NewItem(id, 1, b"{}") for id in ids])
    records.commit([Outcome(x, "stored", x.id.encode()) for x in records.claim("m", 16, 16).claims])
    assert [[item.id for item in lease.collect(2)] for _ in range(4)] == [ids[:2], ids[2:4], ids[4:], []]
    assert (lease.forget(ids), lease.remaining_items(9)) == (ids, [])


def test_the_same_request_that_comes_twice_resumes_its_batch(twice):
    twice.run(steer(twice.create_batch("batch_1", "out"), "pause"))
    assert (twice.create_batch("batch_2", "out"), twice.run(get("batch_1")).batch.status) == ("batch_1", "running")


def test_a_repeat_undoes_nothing_that_others_did_meanwhile(records, twice):
    id, lease = twice.create_batch("batch_1"), Lease.claim(twice)
    for pause in (lambda: twice.run(steer(id, "pause")), lambda: lease.pause(JobError("input_refused", "no"))):
        twice.meanwhile = lambda: records.run(steer(id, "resume"))
        pause()
        assert records.run(get(id)).batch.status == "running"


def test_a_pause_that_is_sent_again_over_http_does_not_undo_a_resume(batches, source, out):
    fill(source, 1)
    batch = batches.start(source, out, model="unstaffed")
    pause = {"url": f"/v1/batches/{batch['id']}/pause", "headers": {"Idempotency-Key": "once"}}
    assert batches.api.post(**pause).json()["status"] == "paused"
    batches.steer(batch, "resume")
    assert batches.api.post(**pause).json()["status"] == "running"
    batches.steer(batch, "cancel")


def test_a_watching_client_does_not_undo_a_resume(batches, source, out, monkeypatch):
    fill(source, 1)
    batch = batches.steer(batches.start(source, out, model="unstaffed"), "pause")

    look = Operations.batch

    async def overtaken(operations, id):
        seen = await look(operations, id)
        batches.steer(batch, "resume")
        return seen

    monkeypatch.setattr(Operations, "batch", overtaken)
    with Client(str(batches.api.base_url)) as client:
        client.wait_batch(batch["id"])
    assert batches.get(batch)["status"] == "running"
    batches.steer(batch, "cancel")
