"""A batch waits for the service's own store, for longer than all its tries would last."""

import time

import pytest

from tests.dispatcher.batches.conftest import start_fleet
from tests.dispatcher.batches.test_faults import on, put
from tests.support.batches import Batches, colours, counts, fill, lines
from tests.support.inputs import picture
from tests.support.s3_servers import S3Server
from tests.support.servers import eventually

ALL_TRIES_SECONDS = 4  # At the tests' `retry_seconds`, they last 1.3.


def test_large_results_wait_in_a_store_that_is_an_empty_mount_point(own_site, source, out, log, gate):
    expected = fill(source, 3)
    batches = start_fleet(own_site.start_valkey())
    batch = batches.start(source, out, params={"padding": 100_000, "gate": str(gate.path), "log": str(log)})
    batches.until(batch, lambda now: now["pending"] == 3 and lines(log))
    batches.steer(batch, "pause")
    gate.open()
    store = own_site.settings.data / "blobs"
    eventually(lambda: list((store / "results").glob("[!.]*")))
    store.rename(away := store.with_name("away"))
    store.mkdir()
    batches.steer(batch, "resume")
    batches.until(batch, lambda now: "storage folder" in (now["waiting"] or "") or now["status"] != "running")
    time.sleep(ALL_TRIES_SECONDS)
    assert batches.get(batch)["status"] == "running"
    away.rename(store)
    assert (batches.finished(batch)["counts"], colours(out)) == (counts(3), expected)


@pytest.mark.slow
def test_inputs_on_the_stores_own_server_wait_for_it(own_site, out):
    server = S3Server(own_site, "minio", "pictures")
    for number in range(5):
        put(server, f"in/{number}.png", picture())
    own_site.values |= on(server) | {"storage_url": "s3://pictures/store"}
    batches = Batches(own_site.start_valkey().listen("api"))
    own_site.start("dispatcher")
    batch = batches.until(batches.start("s3://pictures/in/", out), lambda now: now["listed"])
    server.process.stop()
    own_site.worker(batches.api, "colours")
    batches.until(batch, lambda now: "S3 failed" in (now["waiting"] or "") or now["status"] != "running")
    time.sleep(ALL_TRIES_SECONDS)
    server.start()
    assert batches.finished(batch)["counts"] == counts(5)
