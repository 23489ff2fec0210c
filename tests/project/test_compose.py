"""docker-compose.yml and ops/, as far as they can be checked with no container."""

import io
import json
import re
import shutil
import signal
from pathlib import Path

import boto3
import httpx
import pyarrow.parquet
import pytest
from dotenv import dotenv_values
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from framequeue.catalog import load_catalog
from framequeue.settings import Settings
from framequeue.storage.s3_connection import Server
from tests.support.batches import BATCH_CATALOG, Batches, counts
from tests.support.composed import ROOT, Composed, compose_config, services
from tests.support.inputs import GREEN, RED, picture
from tests.support.receivers import Receiver
from tests.support.servers import Api, Site, eventually

EVERY_PROFILE = ("--profile", "gpu", "--profile", "neuron")


def init(site, *options):
    ended = site.command("init", "--out", site.folder / ".env", *options)
    assert ended.returncode == 0, ended.stderr
    return dotenv_values(site.folder / ".env")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The default services, with a stand-in model that is added as a user would add their own."""
    with Site(project := tmp_path_factory.mktemp("compose")) as site:
        secrets = init(site)
        (project / "tasks").mkdir()
        for file in (BATCH_CATALOG, BATCH_CATALOG.with_name("batch_models.py")):
            shutil.copy(file, project / "tasks")
        with (project / ".env").open("a") as file:
            file.write(f"CATALOG={BATCH_CATALOG.name}\nCPU_MODEL=colours\nFRAMEQUEUE_ALLOW_NETWORKS=127.0.0.1/32\n")
            file.write("FRAMEQUEUE_LEASE_SECONDS=4\nFRAMEQUEUE_RETRY_SECONDS=0.2\n")
            file.write("FRAMEQUEUE_INPUT_S3_REGION=\n")  # The tests' buckets are in the bundled store.
            file.write("SEAWEEDFS_MAY_FORGET=true\n")  # The tests' folder may be on any file system.
        stack = Composed(site, project)
        stack.up()
        stack.project, stack.secrets = project, secrets
        headers = {"Authorization": f"Bearer {secrets['FRAMEQUEUE_KEY']}"}
        stack.api = Api(f"http://127.0.0.1:{stack.ports['8000']}", headers=headers)
        yield stack
        for name in ("worker", "dispatcher", "api"):
            stack.processes[name].ask_to_stop()
        assert [stack.processes[name].stop(patience=30) for name in ("worker", "dispatcher", "api")] == [0, 0, 0]


@pytest.fixture(scope="module")
def job(stack):
    """One that came by a signed upload, and whose end has reached a webhook with secrets in its address."""
    upload = stack.api.post("/v1/uploads").json()
    # A new SeaweedFS holds its second write for about 13 s, while it makes its volumes.
    httpx.put(upload["upload_url"], content=picture(GREEN), trust_env=False, timeout=60).raise_for_status()
    with Receiver(lambda post: 204 if len(receiver.posts) > 1 else 500) as receiver:
        hook = f"{receiver.url}/path-secret?token=query-secret"
        job = stack.api.run({"url": upload["url"]}, task="describe", webhook=hook)
        return job | {"post": receiver.about(job)}


def test_a_job_and_its_webhook(stack, job):
    assert job["result"]["colour"] == GREEN
    secret = stack.api.get("/v1/webhooks/secret").json()["secret"]
    event = Webhook(secret).verify(job["post"].body, job["post"].headers)
    assert (event["type"], event["data"]["result"]) == ("job.succeeded", job["result"])


def test_a_batch(stack):
    s3 = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{stack.ports['8333']}",
        region_name="us-east-1",
        aws_access_key_id=stack.secrets["FRAMEQUEUE_S3_ACCESS_KEY"],
        aws_secret_access_key=stack.secrets["FRAMEQUEUE_S3_SECRET_KEY"],
    )
    s3.create_bucket(Bucket="photos")
    for name, colour in (("red", RED), ("green", GREEN)):
        s3.put_object(Bucket="photos", Key=f"in/{name}.png", Body=picture(colour))
    assert Batches(stack.api).run("s3://photos/in/", "s3://photos/out/")["counts"] == counts(succeeded=2)
    (part,) = s3.list_objects_v2(Bucket="photos", Prefix="out/results/")["Contents"]
    rows = pyarrow.parquet.read_table(io.BytesIO(s3.get_object(Bucket="photos", Key=part["Key"])["Body"].read()))
    assert {row["uri"]: row["colour"] for row in rows.to_pylist()} == {
        "s3://photos/in/red.png": RED,
        "s3://photos/in/green.png": GREEN,
    }


def test_the_published_ports_let_nobody_in_without_a_secret(stack):
    replies = [f"{stack.ports['8000']}/v1/jobs", f"{stack.ports['8000']}/metrics", f"{stack.ports['8333']}/framequeue"]
    assert [httpx.get(f"http://127.0.0.1:{x}", trust_env=False).status_code for x in replies] == [401, 401, 403]


def test_the_logs_are_json_with_the_job_id_and_no_secret(stack, job):
    with Receiver() as server:  # It answers a GET with an error, which names the address.
        failed = stack.api.submit({"url": f"{server.url}/a.jpg?X-Amz-Signature=query-secret"}, task="describe")
        eventually(lambda: failed["id"] in stack.log("worker"))
    stack.api.post(f"/v1/jobs/{failed['id']}/cancel")
    logs = "".join(stack.log(name) for name in ("api", "dispatcher", "worker"))
    lines = [json.loads(line) for line in logs.splitlines()]
    assert {(x["job"], x["level"]) for x in lines if "ending" in x} >= {(job["id"], "info"), (failed["id"], "warning")}
    logs += stack.log("valkey") + stack.log("seaweedfs")
    secrets = [stack.secrets[name] for name in ("FRAMEQUEUE_KEY", "VALKEY_PASSWORD", "SEAWEEDFS_SECRET")]
    assert [secret for secret in (*secrets, "path-secret", "query-secret") if secret in logs] == []


def test_every_metric_that_ops_names_exists(stack, job):
    eventually(lambda: stack.api.workers("colours")[0]["jobs"])
    families = list(text_string_to_metric_families(stack.api.get("/metrics").text))
    served = {sample.name for family in families for sample in family.samples}
    pages = [file for file in (ROOT / "ops").rglob("*") if file.is_file()]
    named = {name for page in pages for name in re.findall(r"\bframequeue_[a-z_]+", page.read_text())}
    assert len(named) > 15 and named <= served
    manual = (ROOT / "docs/fleet.md").read_text()
    assert [x.name for x in families if f"`{x.name.removeprefix('framequeue_')}" not in manual] == []


def test_nothing_is_ready_while_the_store_or_redis_is_away(stack):
    stack.processes.pop("seaweedfs").stop()
    assert not stack.healthy("api")
    stack.up()
    stack.processes["valkey"].ask_to_stop(signal.SIGSTOP)
    try:
        eventually(lambda: not stack.healthy("worker"))
    finally:
        stack.processes["valkey"].ask_to_stop(signal.SIGCONT)
    eventually(lambda: stack.healthy("worker") and stack.healthy("api"))


def test_every_service_is_pinned_checked_and_unprivileged(stack):
    every = services(stack.project, *EVERY_PROFILE)
    assert set(stack.services) == {"api", "dispatcher", "worker", "valkey", "seaweedfs"}
    assert set(every) - set(stack.services) == {"worker-gpu", "worker-neuron"}
    for name, service in every.items():
        image, user = service.get("image"), service.get("user")
        if "build" in service:
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            image, user = (re.findall(rf"^{word} (\S+)", dockerfile, re.MULTILINE)[-1] for word in ("FROM", "USER"))
        assert re.search(r":\d+\.\d+", image) and user not in (None, "root", "0") and service["healthcheck"], name
    published = {name: [port["host_ip"] for port in x["ports"]] for name, x in every.items() if "ports" in x}
    assert published == {"api": ["127.0.0.1"], "seaweedfs": ["127.0.0.1"]}
    assert [name for name, service in every.items() if service["environment"].get("FRAMEQUEUE_KEY")] == ["api"]


def test_by_default_inputs_are_on_aws_and_not_in_the_bundled_store(site):
    init(site)
    variables = services(site.folder)["worker"]["environment"]
    settings = Settings(**{x.removeprefix("FRAMEQUEUE_").lower(): y for x, y in variables.items() if "_S3_" in x})
    inputs = Server.of_inputs(settings)
    assert (inputs.endpoint, inputs.access_key) == (None, None) and Server.of_store(settings).endpoint


def test_the_video_model_s_folder_is_mounted(stack):
    source = Path(load_catalog(ROOT / "tasks/neuron.toml")["video"].source)
    for name in ("api", "worker-neuron"):
        mounts = {x["target"]: x for x in services(stack.project, *EVERY_PROFILE)[name]["volumes"]}
        assert mounts[str(source.parent)]["source"] == str(stack.project / "weights")


def test_there_is_no_default_password(tmp_path):
    (tmp_path / ".env").touch()
    config = compose_config(tmp_path)
    assert (config.returncode != 0, "framequeue init" in config.stderr) == (True, True)


def test_init_makes_fresh_secrets_once_and_can_name_an_outside_store(site, stack):
    secrets = init(site, "--storage-url", "s3://ours/jobs #1 $HOME", "--s3-endpoint-url", "https://minio.example:9000")
    assert not set(secrets.values()) & set(stack.secrets.values())
    assert (site.folder / ".env").stat().st_mode & 0o777 == 0o600
    again = site.command("init", "--out", site.folder / ".env")
    assert (again.returncode, dotenv_values(site.folder / ".env")) == (1, secrets)
    outside = services(site.folder)
    assert outside["seaweedfs"]["deploy"]["replicas"] == 0
    assert outside["worker"]["environment"]["FRAMEQUEUE_STORAGE_URL"] == "s3://ours/jobs #1 $HOME"
