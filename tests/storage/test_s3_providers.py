"""The ways of AWS, R2 and others: on a real MinIO where it has them, and otherwise on a server in front of it."""

import json
import os
import re
import time
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path

import boto3
import httpx
import pytest

from framequeue.cli.doctor_s3 import examine_output, examine_store
from framequeue.inputs.locations import open_location
from framequeue.inputs.sources import Sources
from framequeue.outputs import hold
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.job import new_id
from framequeue.settings import Settings
from framequeue.storage import s3_connection
from framequeue.storage.blobs import Blobs
from tests.support.batches import BATCH_CATALOG, Batches, counts
from tests.support.inputs import RED, picture
from tests.support.s3_front import R2, Front, hiding_missing_keys, ignoring, object_lock, refusing_reads
from tests.support.s3_servers import S3Server
from tests.support.servers import Site, eventually

MANUAL = Path(__file__).parents[2] / "docs/s3.md"
REGION = "eu-west-2"


@pytest.fixture(scope="module")
def minio(servers):
    return servers["minio"]


def on(server, bucket="pictures"):
    keys = {"s3_access_key": server.access_key, "s3_secret_key": server.secret_key}
    return {"s3_endpoint_url": server.url, "storage_url": f"s3://{bucket}/{new_id()}"} | keys


def sources(**values):
    return Sources(settings := Settings(**values), Blobs(settings))


def read(sources, url):
    with sources.open(url) as file:
        return file.read()


def new_bucket(minio, **options):
    minio.client.create_bucket(Bucket=(name := new_id()), **options)
    return name


def findings(found, level):
    return " | ".join(f"{x.text} -> {x.advice}" for x in found if x.level == level)


def temporary_credentials(minio, file, seconds, **options):
    """Real ones from MinIO, given to boto3 by a process. Returns the variables that name it."""
    keys = {"aws_access_key_id": minio.access_key, "aws_secret_access_key": minio.secret_key}
    sts = boto3.client("sts", endpoint_url=minio.url, region_name="us-east-1", **keys)
    role = {"RoleArn": "arn:aws:iam::000000000000:role/any", "RoleSessionName": "test"}
    granted = sts.assume_role(**role, DurationSeconds=seconds, **options)["Credentials"]
    file.write_text(json.dumps(granted | {"Version": 1}, default=datetime.isoformat))
    (config := file.with_suffix(".config")).write_text(f"[default]\ncredential_process = cat {file}\n")
    return {"AWS_CONFIG_FILE": str(config)}


@pytest.mark.slow
def test_an_upload_is_signed_for_the_buckets_own_region(tmp_path, monkeypatch):
    with Site(tmp_path) as site:
        regional = S3Server(site, "minio", "pictures", {"MINIO_SITE_REGION": REGION}, REGION)
        for given in ({}, {"s3_region": "ap-south-1"}):
            address = Blobs(Settings(**on(regional), **given)).driver.presign_upload("a", 3600).url
            assert REGION in address and httpx.put(address, content=b"a", trust_env=False).is_success
        assert len(regional.keys("")) == 3  # With the fixture's own, and no trial's.
        monkeypatch.setenv("AWS_REGION", REGION)
        assert Blobs(Settings(**on(regional))).driver.connection.client.meta.region_name == REGION


@pytest.mark.slow
def test_an_upload_is_promised_no_longer_than_its_credentials_last(site, minio, monkeypatch):
    variables = temporary_credentials(minio, file := site.folder / "granted", 1800)
    monkeypatch.setenv(*variables.popitem())
    site.values |= {"s3_endpoint_url": minio.url, "storage_url": f"s3://pictures/{new_id()}"}
    upload, granted = site.start_valkey().listen("api").post("/v1/uploads").json(), json.loads(file.read_text())
    spare = datetime.fromisoformat(granted["Expiration"]) - datetime.fromisoformat(upload["expires_at"])
    assert timedelta(0) <= spare < timedelta(minutes=2)
    assert httpx.put(upload["upload_url"], content=b"a", trust_env=False).url.port == minio.port
    assert "temporary credentials end" in findings(examine_store(site.settings), "ok")

    file.write_text(json.dumps(granted | {"Expiration": (datetime.now(UTC) + timedelta(minutes=9)).isoformat()}))
    assert Blobs(site.settings).driver.presign_upload("a", 3600) is None


def test_a_region_alone_takes_inputs_off_the_stores_server(servers, minio, monkeypatch):
    minio.client.put_object(Bucket=(bucket := new_bucket(minio)), Key="a", Body=b"a")
    in_place_of_aws = {"ENDPOINT_URL": minio.url, "ACCESS_KEY_ID": minio.access_key}
    for name, value in (in_place_of_aws | {"SECRET_ACCESS_KEY": minio.secret_key}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with pytest.raises(JobError, match=r"does not exist.*FRAMEQUEUE_INPUT_S3_REGION"):
        read(sources(**on(servers["seaweedfs"])), f"s3://{bucket}/a")
    assert read(sources(**on(servers["seaweedfs"]), input_s3_region="us-east-1"), f"s3://{bucket}/a") == b"a"
    inputs = s3_connection.Server.of_inputs(Settings(s3_access_key="the store's", input_s3_region=REGION))
    assert (inputs.access_key, inputs.region) == ("the store's", REGION)


def test_with_no_credentials_public_buckets_are_read_and_late_ones_are_found(minio, tmp_path, monkeypatch):
    public = new_bucket(minio)
    anyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{public}/*"}
    minio.client.put_bucket_policy(Bucket=public, Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]}))
    minio.client.put_object(Bucket=public, Key="a", Body=b"a")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    monkeypatch.setattr(s3_connection, "LOOKUP_SECONDS", 0)
    settings = Settings(s3_endpoint_url=minio.url, storage_url="s3://pictures")
    inputs = Sources(settings, store := Blobs(settings))
    assert read(inputs, f"s3://{public}/a") == b"a"
    for request in (store.check, lambda: read(inputs, "s3://pictures/probe")):
        with pytest.raises(TransientError, match="no credentials for S3 were found"):
            request()
    file.write_text(f"[default]\naws_access_key_id={minio.access_key}\naws_secret_access_key={minio.secret_key}\n")
    assert read(inputs, "s3://pictures/probe") == store.read("probe") == b"x"


@pytest.mark.parametrize("sizes", [(9, 10, 3), pytest.param((16, 0), marks=pytest.mark.slow)], ids=str)
def test_parts_are_equal_and_have_checksums(minio, sizes):
    with Front(minio, R2(), object_lock) as front:
        store, pieces = Blobs(Settings(**on(front))), [os.urandom(size * 2**20) for size in sizes]
        writer = store.driver.writer("a")
        for piece in pieces[:-1]:
            writer.write(piece)
        writer.commit(BytesIO(pieces[-1]))
        assert store.read("a") == b"".join(pieces)


def test_a_store_that_demands_checksums_is_written_but_not_presigned(minio):
    with Front(minio, object_lock) as front:
        (store := Blobs(settings := Settings(**on(front)))).put("a", b"a")
        assert (store.read("a"), store.driver.presign_upload("b", 3600)) == (b"a", None)
        assert "Object Lock" in findings(examine_store(settings), "note")


def test_s3_s_explanation_is_passed_on(minio):
    said = "User: arn:aws:sts::1:assumed-role/a is not authorized to perform: kms:Decrypt"
    with Front(minio, refusing_reads("secret", 403, "AccessDenied", said)) as front:
        for request in ((inputs := sources(**on(front))).open, inputs.describe):
            with pytest.raises(JobError, match=f"AccessDenied.*{said}"):
                request("s3://pictures/secret.png")


def output(server, bucket="pictures"):
    return open_location(sources(**on(server)), f"s3://{bucket}/{new_id()}", owner=False)


@pytest.mark.parametrize("header", ["if-match", pytest.param("if-none-match", marks=pytest.mark.slow)])
def test_a_server_that_ignores_a_condition_gets_no_output(minio, header):
    with Front(minio, ignoring(header)) as front:
        with pytest.raises(JobError, match="ignores If-Match") as refused:
            hold.Hold(place := output(front), "batch_1", 12, bool)
        assert (refused.value.code, list(place.walk())) == ("output_unsafe", [])
        settings = Settings(**on(front))
        for found in (examine_store(settings), examine_output(settings, place.url)):
            assert "ignores If-Match" in findings(found, "fault")


@pytest.mark.slow
def test_a_versioned_output_is_held_with_few_writes(minio, monkeypatch):
    age = renewals = 0
    while age < 86_400:
        age, renewals = age + hold.lengthened(12, age) / hold.RENEWALS, renewals + 1
    assert renewals < 700

    monkeypatch.setattr(hold, "SHARE_OF_AGE", 10**6)
    versioned = output(minio, new_bucket(minio, ObjectLockEnabledForBucket=True))
    holds = [hold.Hold(place, "batch_1", 0.1, bool) for place in (versioned, output(minio))]
    time.sleep(0.5)
    assert len(minio.client.list_object_versions(Bucket=versioned.url.split("/")[2])["Versions"]) == 2
    with pytest.raises(JobError, match=r"if that has died, the output is free in (9|10) min"):
        hold.wait_until_free(versioned, lambda batch: False)
    assert holds[1]._holder.seconds == 0.1
    for held in holds:
        held.release()
    assert "has versions" in findings(examine_output(Settings(**on(minio)), versioned.url), "note")


@pytest.mark.parametrize("kind", ["minio", "seaweedfs"])
@pytest.mark.slow
def test_doctor_passes_a_sound_store_and_leaves_nothing(servers, kind):
    found = list(examine_store(settings := Settings(**on(servers[kind]))))
    assert re.search("presigned upload works.*honours conditional", findings(found, "ok"))
    assert (findings(found, "fault"), "not on AWS" in findings(found, "note")) == ("", True)
    assert not servers[kind].keys(settings.storage_url.split("/")[3])


@pytest.mark.slow
def test_doctor_names_a_missing_right_and_a_wrong_public_address(servers, minio):
    with Front(minio, hiding_missing_keys(minio)) as front:
        assert "the API is never ready" in findings(examine_store(Settings(**on(front))), "fault")
    elsewhere = Settings(**on(minio), s3_public_url=servers["seaweedfs"].url)
    assert "a presigned upload got 403 InvalidAccessKeyId" in findings(examine_store(elsewhere), "fault")


def start_fleet(site):
    site.values |= {"catalog": BATCH_CATALOG, "lease_seconds": 10, "part_rows": 50}
    batches = Batches(site.start_valkey().listen("api"))
    site.start("dispatcher")
    site.worker(batches.api, "colours")
    return batches


@pytest.mark.slow
def test_the_manual_s_policy_is_enough(site, minio, monkeypatch):
    buckets = {name: new_bucket(minio) for name in ("STORE", "INPUTS", "OUTPUTS")}
    policy = re.search(r"(?s)```json\n(.*?)```", MANUAL.read_text())[1]
    policy = json.dumps(json.loads(re.sub("|".join(buckets), lambda name: buckets[name[0]], policy)))
    monkeypatch.setenv(*temporary_credentials(minio, site.folder / "granted", 7200, Policy=policy).popitem())
    site.values |= {"s3_endpoint_url": minio.url, "storage_url": f"s3://{buckets['STORE']}/framequeue"}
    minio.client.put_object(Bucket=buckets["INPUTS"], Key="a.png", Body=picture())
    source, out = f"s3://{buckets['INPUTS']}/", f"s3://{buckets['OUTPUTS']}/out"
    api = (batches := start_fleet(site)).api

    assert api.get("/readyz").status_code == 200
    upload = api.post("/v1/uploads").json()
    httpx.put(upload["upload_url"], content=picture(), trust_env=False).raise_for_status()
    for given in ({"url": upload["url"]}, picture() + bytes(20_000_000)):
        assert (job := api.run(given, task="describe"))["result"]["colour"] == RED
    assert api.delete(f"/v1/jobs/{job['id']}").is_success
    assert batches.run(source, out)["counts"] == counts(1)
    assert (
        "Access Denied"
        in batches.until(batches.start(source, source + "out"), lambda x: x["error"])["error"]["message"]
    )
    ended = site.command("doctor", "--out", out)
    assert (ended.returncode, ended.stdout.count("honours conditional writes")) == (0, 2), ended.stdout


@pytest.mark.slow
def test_a_batch_on_r2_counts_archived_objects_and_goes_on(site, minio):
    bucket, cold = new_bucket(minio), ["/cold-"]
    for name in [*(f"cold-{number}" for number in range(120)), "warm"]:
        minio.client.put_object(Bucket=bucket, Key=f"in/{name}.png", Body=picture() + name.encode())

    def glacier(request):
        if request.method == "GET" and any(name in request.path for name in cold):
            return 403, "InvalidObjectState", "The operation is not valid for the object's storage class"
        return None

    with Front(minio, r2 := R2(), glacier, object_lock) as front:
        site.values |= on(front)
        batches, places = start_fleet(site), (f"s3://{bucket}/in/", f"s3://{bucket}/out/")
        batch = batches.until(batches.start(*places), lambda now: now["status"] != "running")
        assert (batch["status"], batch["failures"], r2.throttled > 0) == ("succeeded", {"input_archived": 120}, True)
        assert [event["type"] for event in batch["events"]] == ["batch.succeeded"]
        cold.clear()
        assert batches.run(*places)["counts"] == counts(succeeded=120, reused=1)
        eventually(lambda: not minio.client.list_objects_v2(Bucket=bucket, Prefix="out/.hold")["KeyCount"])
