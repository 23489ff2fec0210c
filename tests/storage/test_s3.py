"""The store on one real S3 server, and the users' buckets on another kind, with other credentials."""

import os
from types import SimpleNamespace

import httpx
import pytest

from framequeue.schema.errors import JobError, TransientError
from framequeue.storage.blobs import Blobs
from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.servers import Site, eventually


@pytest.fixture(scope="module", params=[("minio", "seaweedfs"), ("seaweedfs", "minio")], ids=lambda pair: pair[0])
def fleet(request, servers, tmp_path_factory):
    store, users = (servers[kind] for kind in request.param)
    settings = {"storage_url": "s3://pictures/service/", "s3_public_url": f"http://localhost:{store.port}"}
    for prefix, server in (("s3", store), ("input_s3", users)):
        values = {"endpoint_url": server.url, "access_key": server.access_key, "secret_key": server.secret_key}
        settings |= {f"{prefix}_{name}": value for name, value in values.items()}
    with Site(tmp_path_factory.mktemp("fleet"), retry_seconds=0.5, **settings).start_valkey() as site:
        api = site.listen("api")
        site.worker(api)
        yield SimpleNamespace(api=api, store=store, users=users)


def test_uploads_and_large_results_pass_through_the_store(fleet):
    before = fleet.store.keys("service/")
    job = fleet.api.run(picture(GREEN), video([BLUE]), params={"frames": 1, "padding": 100_000})
    assert job["result"]["seen"] == [[GREEN], [BLUE]]
    assert sorted(key.split("/")[1] for key in fleet.store.keys("service/") - before) == ["inputs", "inputs", "results"]
    fleet.api.delete(f"/v1/jobs/{job['id']}")
    assert fleet.store.keys("service/") == before


def test_a_large_upload_arrives_whole_in_parts(fleet):
    content = os.urandom(20_000_000)
    job = fleet.api.submit(content, model="unstaffed")
    stored = fleet.store.client.get_object(Bucket="pictures", Key=f"service/inputs/{job['id']}.0")
    assert stored["Body"].read() == content
    assert stored["ETag"].strip('"').endswith("-3")


def test_a_presigned_upload_uses_the_public_endpoint(fleet):
    upload = fleet.api.post("/v1/uploads").json()
    assert upload["upload_url"].startswith(f"http://localhost:{fleet.store.port}/")
    assert fleet.api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": upload["url"]}]}).status_code == 422
    httpx.put(upload["upload_url"], content=picture(BLUE), trust_env=False).raise_for_status()
    assert fleet.api.run({"url": upload["url"]})["result"]["seen"] == [[BLUE]]


def test_a_users_own_object(fleet):
    key = "2026/фото #2 (a+b)?100%25.png"
    fleet.users.client.put_object(Bucket="pictures", Key=key, Body=picture())
    job = fleet.api.run({"url": f"s3://pictures/{key}"})
    assert job["result"]["seen"] == [[RED]]
    fleet.api.delete(f"/v1/jobs/{job['id']}")
    assert key in fleet.users.keys("2026/")


@pytest.mark.parametrize("url", ["s3://pictures/absent.png", "s3://absent/a.png"])
def test_a_missing_object_fails_at_once(fleet, url):
    job = fleet.api.run({"url": url})
    assert (job["error"]["code"], job["attempts"]) == ("input_not_found", 1)
    assert url in job["error"]["message"]


@pytest.mark.parametrize("kind", ["minio", "seaweedfs"])
def test_a_store_whose_bucket_is_missing_is_away_and_not_empty(site, servers, kind):
    server = servers[kind]
    site.values.update(s3_endpoint_url=server.url, s3_access_key=server.access_key, s3_secret_key=server.secret_key)
    site.values.update(storage_url="s3://pictures", s3_region="us-east-1")
    assert (Blobs(site.settings).exists("probe"), Blobs(site.settings).exists("absent")) == (True, False)
    site.values["storage_url"] = "s3://absent"
    with pytest.raises(TransientError):
        Blobs(site.settings).exists("probe")


def test_an_outage_refuses_uploads_and_delays_reads(fleet, servers):
    minio = servers["minio"]
    minio.client.put_object(Bucket="pictures", Key="kept.png", Body=picture())
    minio.process.stop()
    try:
        if fleet.store is minio:
            reply = fleet.api.post("/v1/jobs", data={"task": "echo"}, files={"file": picture()})
            assert (reply.status_code, reply.json()["code"]) == (503, "storage_unavailable")
            return
        job = fleet.api.submit({"url": "s3://pictures/kept.png"})
        eventually(lambda: "tried again" in (fleet.api.job(job)["waiting"] or ""))
    finally:
        minio.start()
    assert fleet.api.finished(job)["result"]["seen"] == [[RED]]


def test_a_file_in_the_store_that_is_over_the_limit_is_not_downloaded(site, servers):
    """A presigned upload goes past the API, so nothing has checked its size."""
    server = servers["minio"]
    site.values.update(s3_endpoint_url=server.url, s3_access_key=server.access_key, s3_secret_key=server.secret_key)
    site.values.update(storage_url="s3://pictures/limited", max_file_bytes=9)
    (blobs := Blobs(site.settings)).put("uploads/a", bytes(10))
    with pytest.raises(JobError, match="over the limit of 9 bytes"):
        blobs.open("uploads/a")
