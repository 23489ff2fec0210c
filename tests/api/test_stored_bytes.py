"""A key's limit on the bytes that it keeps in the store, and what its upload addresses still take."""

import base64
import threading

import httpx
import pytest

from framequeue.dispatcher.retention import Retention
from framequeue.schema.job import new_id
from framequeue.state.keys import digest
from framequeue.tasks.queue import Queue
from tests.api.test_keys import new_key, with_key
from tests.support.servers import Site, eventually

MIB = 2**20


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("stored"), key="sesame", max_stored_bytes=1000).start_valkey() as site:
        operator = with_key(site.listen("api"), "sesame")
        operator.site = site
        yield operator


def by_form(api, size, **headers):
    return api.post("/v1/jobs", data={"task": "echo"}, files={"file": bytes(size)}, headers=headers)


def by_data_address(api, size):
    url = "data:;base64," + base64.b64encode(bytes(size)).decode()
    return api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": url}]})


def put(address, content):
    return httpx.put(address, content=content, trust_env=False, timeout=60)


def by_upload(api, size):
    return put(api.post("/v1/uploads").json()["upload_url"], bytes(size))


def is_full(reply):
    return (reply.status_code, reply.json()["code"], "max_stored_bytes" in reply.text) == (413, "too_many_bytes", True)


def bytes_on_disk(site):
    return sum(file.stat().st_size for file in (site.settings.data / "blobs").glob("*/*"))


def remove_files(site, done):
    stop = threading.Event()
    threading.Thread(target=Retention(site.settings, Queue(site.settings), stop).remove_files, daemon=True).start()
    try:
        eventually(done)
    finally:
        stop.set()


@pytest.mark.parametrize("limit", [1000, 20 * MIB])
@pytest.mark.parametrize("send", [by_form, by_data_address, by_upload])
def test_every_way_in_counts_to_the_byte(operator, send, limit):
    key, before = new_key(operator, new_id(), max_stored_bytes=limit), bytes_on_disk(operator.site)
    assert is_full(send(key, limit + 1))
    assert send(key, limit - 10).is_success
    assert all(is_full(other(key, 11)) for other in (by_form, by_data_address, by_upload))
    assert send(key, 10).is_success
    assert key.submit("a text takes no room")["status"] == "queued"
    eventually(lambda: bytes_on_disk(operator.site) - before == limit)


def test_a_deleted_job_gives_its_bytes_back_even_from_the_archive(operator):
    key = new_key(operator, "deleter")
    jobs = [by_form(key, 500).json() for _ in range(2)]
    key.post(f"/v1/jobs/{jobs[0]['id']}/cancel")
    Queue(operator.site.settings).archive.make_room(1)
    for job in jobs:
        assert is_full(by_form(key, 1))
        key.delete(f"/v1/jobs/{job['id']}")
        assert by_form(key, 500).is_success


def test_a_request_that_is_sent_again_finds_its_job_and_counts_once(operator):
    key = new_key(operator, "repeater", max_stored_bytes=12 * MIB)
    first, again = (by_form(key, 10 * MIB, **{"Idempotency-Key": "k"}).json() for _ in range(2))
    assert first["id"] == again["id"]
    eventually(lambda: by_form(key, 2 * MIB).is_success)


def test_files_that_are_still_arriving_count(operator):
    key = new_key(operator, "streamer", max_stored_bytes=20 * MIB)

    def slowly():
        yield bytes(15 * MIB)
        eventually(lambda: operator.site.redis().hget("fq:stored", "streamer"))
        assert is_full(by_form(key, 15 * MIB))
        raise ConnectionAbortedError

    with pytest.raises((ConnectionAbortedError, httpx.TransportError)):
        put(key.post("/v1/uploads").json()["upload_url"], slowly())
    eventually(lambda: operator.site.redis().hget("fq:stored", "streamer") == "0")
    assert by_form(key, 20 * MIB).is_success


def test_retention_gives_bytes_back(site):
    site.values.update(max_stored_bytes=1000, retention_seconds=1)
    api = site.start_valkey().listen("api")
    job = by_form(api, 400).json()
    assert by_upload(api, 600).is_success and is_full(by_form(api, 1))
    api.post(f"/v1/jobs/{job['id']}/cancel")
    site.start("dispatcher")
    eventually(lambda: by_form(api, 1000).is_success)
    assert site.redis().keys("fq:reservations*") == []


@pytest.mark.parametrize("kind", ["minio", "seaweedfs"])
def test_presigned_uploads(site, servers, kind):
    server = servers[kind]
    site.values.update(storage_url=f"s3://pictures/{new_id()}", s3_endpoint_url=server.url, s3_region="us-east-1")
    site.values.update(s3_access_key=server.access_key, s3_secret_key=server.secret_key, key="sesame")
    operator, redis = with_key(site.start_valkey().listen("api"), "sesame"), site.redis()

    small = new_key(operator, "small", max_stored_bytes=1000)
    address = small.post("/v1/uploads?size=600").json()["upload_url"]
    assert address.startswith(server.url)
    assert (put(address, bytes(601)).status_code, put(address, bytes(600)).status_code) == (403, 200)
    assert is_full(small.post("/v1/uploads?size=401")) and is_full(by_upload(small, 401))
    assert small.post("/v1/uploads?size=400").is_success and is_full(by_form(small, 1))

    large = new_key(operator, "large", max_stored_bytes=10 * 2**30)
    addresses = [large.post("/v1/uploads").json()["upload_url"] for _ in range(2)]
    assert [address.startswith(server.url) for address in addresses] == [True, False]
    assert all(put(address, bytes(7)).is_success for address in addresses)

    redis.zadd("fq:reservations:due", dict.fromkeys(redis.hkeys("fq:reservations"), 0))  # The addresses have expired.
    remove_files(site, lambda: redis.hgetall("fq:stored") == {"small": "600", "large": "14"})


def test_the_command_sets_it_and_an_older_key_has_the_service_s(operator):
    site = operator.site
    assert site.command("keys", "create", "roomy", "--max-stored-bytes", 2**40 + 1).returncode == 0
    older = '{"name":"older","read":[],"write":[],"max_queued":7,"max_rate":null,"created_at":"2026-12-01T00:00:00Z",'
    site.redis().hset("fq:keys", "older", older + f'"revoked_at":null,"v":1,"digest":"{digest(b"fq_key_older")}"}}')
    listed = site.command("keys", "list").stdout.splitlines()
    assert {"roomy: max_stored_bytes 1099511627777", "older: max_queued 7"} <= set(listed)
    key = with_key(operator, "fq_key_older")
    assert by_form(key, 1000).is_success and is_full(by_form(key, 1))


def test_an_upload_address_ends_with_its_key(operator):
    key = new_key(operator, "leaked")
    before = bytes_on_disk(operator.site)
    addresses = [key.post("/v1/uploads").json()["upload_url"] for _ in range(2)]

    def revoked_half_way():
        yield b"a"
        operator.get("/v1/keys")  # Time for the upload to be let in.
        operator.delete("/v1/keys/leaked")
        yield b"b"

    refusals = [put(addresses[0], revoked_half_way()), put(addresses[1], b"a")]
    operator.post("/v1/keys?replace=true", json={"name": "leaked"}).raise_for_status()
    refusals.append(put(addresses[1], b"a"))
    assert [(reply.status_code, reply.json()["code"]) for reply in refusals] == [(403, "key_revoked")] * 3
    assert bytes_on_disk(operator.site) == before
