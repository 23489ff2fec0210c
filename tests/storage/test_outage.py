"""Accepted jobs wait for the service's own store, and nothing takes an empty mount point for it."""

import shutil
from contextlib import contextmanager

import httpx
import pytest

from framequeue.schema.errors import JobError, TransientError
from framequeue.storage.blobs import Blobs
from framequeue.tasks.queue import Queue
from tests.support.inputs import GREEN, RED, Gate, picture, web_server
from tests.support.servers import Site, eventually

TRIES = 8


@contextmanager
def unmounted(folder):
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    try:
        yield
        assert list(folder.iterdir()) == []
    finally:
        shutil.rmtree(folder)
        away.rename(folder)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("away")
    with Site(folder, storage_url=folder / "store", retry_seconds=0.001, lease_seconds=1.5).start_valkey() as site:
        site.api, site.store = site.listen("api"), folder / "store"
        site.worker(site.api)
        yield site


@contextmanager
def worker_kept_full(api, folder):
    (gate := Gate(folder)).hold(api)
    last = [api.submit("filler") for _ in range(15)][-1]
    eventually(lambda: api.job(last)["status"] == "running")
    try:
        yield gate
    finally:
        gate.open()


def test_inputs_uploads_and_results_wait_for_longer_than_all_retries(service, tmp_path):
    api = service.api
    upload = api.post("/v1/uploads").json()
    httpx.put(upload["upload_url"], content=picture(GREEN), trust_env=False).raise_for_status()
    with worker_kept_full(api, tmp_path) as gate:
        jobs = [api.submit(picture()), api.submit({"url": upload["url"]}), api.submit("a", params={"padding": 70_000})]
        with unmounted(service.store):
            hurried = api.submit("a", params={"padding": 70_000}, ttl=2)
            gate.open()
            eventually(lambda: all(x["attempts"] > TRIES or x["finished_at"] for x in map(api.job, jobs)))
            assert [api.job(job)["error"] for job in jobs] == [None] * 3
            assert eventually(lambda: "mount it" in (api.job(jobs[0])["waiting"] or ""))
            assert api.finished(hurried)["status"] == "expired"
            assert api.run("needs no store")["status"] == "succeeded"
            named = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": upload["url"]}]})
            assert (named.status_code, api.get("/readyz").status_code) == (503, 503)
    assert [api.finished(job)["result"]["seen"] for job in jobs] == [[[RED]], [[GREEN]], ["a"]]


def test_a_file_that_is_gone_from_a_store_that_is_there_fails_its_job(service, tmp_path):
    with worker_kept_full(service.api, tmp_path):
        job = service.api.submit(picture())
        (service.store / "inputs" / f"{job['id']}.0").unlink()
    job = service.api.finished(job)
    assert (job["error"]["code"], job["attempts"]) == ("input_not_found", 1)


def uses_of(blobs):
    key = "inputs/" + "0" * 32
    yield from (lambda: blobs.put(key, b"a"), lambda: blobs.open(key), lambda: blobs.exists(key))
    yield from (lambda: blobs.delete(key), lambda: list(blobs.driver.walk("inputs/")))


@pytest.mark.parametrize("below", ["", "framequeue/store"])
def test_a_role_that_starts_on_an_empty_mount_point_leaves_it_alone(service, tmp_path, below):
    (mount := tmp_path / "mount").mkdir()
    settings = service.settings.model_copy(update={"storage_url": str(mount / below)})
    Queue(settings).blobs.put("inputs/kept", b"kept")
    with unmounted(mount):
        blobs = Queue(settings).blobs
        for use in uses_of(blobs):
            with pytest.raises(TransientError):
                use()
    assert blobs.read("inputs/kept") == b"kept"


def test_an_empty_mount_point_is_not_a_new_store_while_0_4_0s_jobs_wait(site):
    site.values["storage_url"] = mount = site.folder / "mount"
    mount.mkdir()
    site.start_valkey().redis().hset("fq:unfinished", "operator", 1)
    Queue(site.settings)
    assert list(mount.iterdir()) == []


def test_a_new_store_is_made_when_redis_comes_late(site):
    site.start_valkey().valkey.process.stop()
    api = site.listen("api")
    site.valkey.keep_running()
    assert [api.submit(given)["status"] for given in ("a", picture())] == ["queued"] * 2


@pytest.mark.parametrize(
    ("body", "is_gone"), [(b"NoSuchKey", True), (b"NoSuchBucket", False), (None, False)], ids=["key", "bucket", "proxy"]
)
def test_only_a_missing_key_means_that_an_object_is_gone(site, body, is_gone):
    """An S3 server whose disk is away has no buckets, and a proxy that has lost it may answer 404 itself."""
    with web_server(lambda _: (404, {}, b"<Error><Code>%s</Code></Error>" % body if body else b"")) as port:
        site.values.update(storage_url="s3://ours", s3_endpoint_url=f"http://127.0.0.1:{port}")
        site.values.update(s3_access_key="user", s3_secret_key="password", s3_region="us-east-1")
        with pytest.raises(JobError) as raised:
            Blobs(site.settings).open("inputs/a")
    assert isinstance(raised.value, TransientError) != is_gone
