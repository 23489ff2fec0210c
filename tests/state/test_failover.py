"""A real replica is promoted under load, behind one address."""

import signal
import threading
import time
from contextlib import closing

import pytest

from framequeue.schema.job import new_id
from framequeue.state.batches import Lease, LeaseLost, NewItem
from framequeue.threads import in_background
from tests.support.batches import BATCH_CATALOG, Batches, colours, counts, fill
from tests.support.inputs import RED, picture
from tests.support.redis_servers import Endpoint, Node
from tests.support.servers import Site, eventually
from tests.support.state import Records, batch_lease

RECOVERY_SECONDS = 15


def pair(site):
    primary = Node(site, "--appendonly", "yes", "--repl-diskless-sync-delay", 0)
    replica = Node(site, "--appendonly", "yes", "--replicaof", "127.0.0.1", primary.port)
    eventually(lambda: replica.client.info()["master_link_status"] == "up")
    return primary, replica


def caught_up(primary, replica):
    offset = primary.client.info()["master_repl_offset"]
    eventually(lambda: replica.client.info()["master_repl_offset"] >= offset)


def planned(primary, replica, endpoint):
    """The old primary stays, as a replica, with its connections open."""
    primary.client.execute_command("FAILOVER", "TO", "127.0.0.1", replica.port)
    eventually(lambda: replica.client.info()["role"] == "master")
    endpoint.node = replica


def lagging(primary, replica, endpoint):
    """The replica never gets the last half second."""
    replica.client.replicaof("NO", "ONE")
    time.sleep(0.5)
    endpoint.node = replica
    primary.client.replicaof("127.0.0.1", replica.port)


def vanished(primary, replica, endpoint):
    """The old primary's connections go silent, and are never closed."""
    primary.process.ask_to_stop(signal.SIGSTOP)
    replica.client.replicaof("NO", "ONE")
    endpoint.node = replica


class Callers:
    """Each sends one job after another. Notes when each job that was accepted had been sent."""

    def __init__(self, api):
        self.accepted, self.refusals = {}, []
        self._api, self._stop = api, threading.Event()
        self._threads = [in_background(self._send) for _ in range(4)]

    def close(self):
        self._stop.set()
        for thread in self._threads:
            thread.result()

    def _send(self):
        while not self._stop.wait(0.05):
            sent = time.monotonic()
            reply = self._api.post("/v1/jobs", data={"task": "describe"}, files={"file": picture()})
            if reply.is_success:
                self.accepted[reply.json()["id"]] = sent
            else:
                self.refusals.append((sent, reply.status_code))


@pytest.mark.slow
@pytest.mark.parametrize("fail_over", [planned, lagging, vanished])
def test_the_service_goes_on_by_itself(tmp_path, fail_over, record_property):
    expected, out = fill(tmp_path / "in", 200), tmp_path / "out"
    (tmp_path / "redis").mkdir()
    with Site(tmp_path / "redis") as servers:
        primary, replica = pair(servers)
        settings = {"catalog": BATCH_CATALOG, "allow": tmp_path, "batch_window": 16}
        with closing(endpoint := Endpoint(primary)), Site(tmp_path, redis_url=endpoint.url, **settings) as site:
            batches = Batches(api := site.listen("api"))
            roles = [api.process, site.start("dispatcher"), site.worker(api, "colours")]
            batch = batches.start(tmp_path / "in", out, params={"seconds": 0.03})
            with closing(callers := Callers(api)):
                assert not batches.until(batch, lambda now: now["counts"]["succeeded"] > 20)["finished_at"]
                caught_up(primary, replica)
                began = time.monotonic()
                fail_over(primary, replica, endpoint)
                promoted = time.monotonic()
                eventually(lambda: max(callers.accepted.values()) > promoted, RECOVERY_SECONDS)
                job = api.finished({"id": max(callers.accepted.copy().items(), key=lambda x: x[1])[0]})
                record_property("seconds", seconds := time.monotonic() - promoted)
                assert (job["status"], seconds < RECOVERY_SECONDS) == ("succeeded", True)
                assert batches.finished(batch, 120)["counts"] == counts(200)
            assert colours(out) == expected

            assert {status for _, status in callers.refusals} <= {503}
            assert all(sent < promoted + RECOVERY_SECONDS for sent, _ in callers.refusals)
            for id, sent in callers.accepted.items():
                if fail_over is planned or not began - 1 < sent < promoted:
                    assert api.finished({"id": id})["result"]["colour"] == RED
            # Subscribers and Celery have moved too: nothing merely gets by on polling.
            eventually(lambda: len(replica.client.client_list("pubsub")) == 2, RECOVERY_SECONDS)
            assert api.get(f"/v1/jobs/{job['id']}/thumbnail").status_code == 200
            if fail_over is vanished:  # On loopback, the kernel answers the probes that would show a host to be gone.
                primary.process.ask_to_stop(signal.SIGKILL)
            eventually(lambda: "brpop" in {x["cmd"] for x in replica.client.client_list()}, RECOVERY_SECONDS)
            replica.client.config_resetstat()
            eventually(
                lambda: api.run(picture(), task="describe") and "cmdstat_lpush" in replica.client.info("all"), 20
            )
            assert [role.exit_code for role in roles] == [None] * 3


def test_a_batch_whose_items_a_failover_has_lost_is_taken_anew(site):
    primary, replica = pair(site)
    with closing(endpoint := Endpoint(primary)):
        site.values["redis_url"] = endpoint.url
        lease = batch_lease(records := Records(site.settings), 1)
        caught_up(primary, replica)
        replica.client.replicaof("NO", "ONE")
        lease.feed("echo", [NewItem(new_id(), 1, b"{}")])
        endpoint.node = replica
        primary.client.replicaof("127.0.0.1", replica.port)
        with pytest.raises(LeaseLost):
            lease.collect(10)
        assert Lease.claim(records).id == lease.id
