"""Each key has its own jobs, and reaches only what it is granted."""

import re

import httpx
import pytest

from framequeue.inputs.grants import Grants
from framequeue.schema.errors import JobError
from framequeue.schema.keys import Key
from framequeue.settings import Settings
from tests.support.batches import Batches, fill, json_lines
from tests.support.inputs import RED, picture
from tests.support.receivers import Receiver, delivery_of
from tests.support.servers import Api, Site, eventually

OPEN_ROUTES = {("get", "/healthz"), ("get", "/readyz"), ("put", "/v1/uploads/{id}")}


def with_key(api, secret):
    return Api(api.base_url, headers={"Authorization": f"Bearer {secret}"})


def new_key(operator, name, **fields):
    return with_key(
        operator, operator.post("/v1/keys", json={"name": name} | fields).raise_for_status().json()["secret"]
    )


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    settings = {"key": "sesame", "allow": tmp_path_factory.getbasetemp(), "allow_networks": "127.0.0.1/32"}
    with Site(tmp_path_factory.mktemp("keys"), **settings) as site:
        operator = with_key(site.listen("serve", "--model", "echo"), "sesame")
        operator.site = site
        yield operator


def routes(operator):
    paths = operator.get("/openapi.json").json()["paths"]
    return {(method, path) for path in paths for method in paths[path]} | {("get", "/openapi.json")}


def test_every_route_with_no_key(operator):
    for stranger in (Api(operator.base_url), with_key(operator, "other"), with_key(operator, "fq_key_other")):
        assert {x for x in routes(operator) if stranger.request(*x).status_code != 401} == OPEN_ROUTES


def test_every_route_with_another_s_key(operator, tmp_path):
    fill(tmp_path / "in", 1)
    ann, bob = new_key(operator, "ann", write=[tmp_path.as_uri()]), new_key(operator, "bob")
    upload = ann.post("/v1/uploads", headers={"Idempotency-Key": "same"}).json()
    assert Api(operator.base_url).put(upload["upload_url"], content=picture()).status_code == 204
    with Receiver() as receiver:
        job = ann.run({"url": upload["url"]}, webhook=receiver.url)
        delivery = delivery_of(ann, job, lambda x: x["tries"])
    batch = Batches(ann).run(tmp_path / "in", tmp_path / "out", task="echo")
    ids = {"jobs": job["id"], "batches": batch["id"], "webhooks": delivery["id"]}
    private = [*ids.values(), ann.get("/v1/webhooks/secret").json()["secret"]]

    walked = 0
    for other in (bob, operator):
        for method, path in sorted(routes(operator) - OPEN_ROUTES):
            if "{id}" in path:
                address = path.replace("{id}", ids[path.split("/")[2]]).replace("{action}", "retry")
                reply = other.request(method, re.sub("{.*?}", "0", address))
                assert (reply.status_code, "there is no" in reply.json()["detail"]) == (404, True), path
                walked += 1
            elif method == "get" and "{" not in path:
                assert not any(text in other.get(path).text for text in private), path
        for url in (upload["url"], upload["url"].removesuffix(".ann")):
            assert (
                other.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": url}]}).json()["code"]
                == "input_not_found"
            )
    assert walked >= 16
    assert (ann.job(job), Batches(ann).get(batch), delivery_of(ann, job)) == (job, batch, delivery)
    assert [x["id"] for x in ann.get("/v1/jobs").json()["jobs"]] == [job["id"]]
    assert bob.post("/v1/uploads", headers={"Idempotency-Key": "same"}).json()["url"][:41] != upload["url"][:41]
    assert {bob.get("/v1/keys").status_code, bob.delete("/v1/keys/ann").status_code} == {403}
    search = {"out": (tmp_path / "out").as_uri(), "query": {"text": "a"}}
    assert bob.post("/v1/search", json=search).json()["code"] == "input_refused"


def test_idempotency_keys_are_each_key_s_own(operator):
    sent = {"json": {"task": "echo", "inputs": [{"text": "a"}]}, "headers": {"Idempotency-Key": "order-1"}}
    keys = [new_key(operator, "first"), new_key(operator, "second"), operator]
    ids = [key.post("/v1/jobs", **sent).json()["id"] for key in keys * 2]
    assert (len(set(ids)), ids[:3]) == (3, ids[3:])


def test_a_batch_reads_and_writes_only_what_is_granted(operator, tmp_path):
    (own,), (foreign,) = fill(tmp_path / "in", 1), fill(tmp_path / "in-private", 1)
    (tmp_path / "in" / "link.png").symlink_to(tmp_path / "in-private" / "0000.png")
    (tmp_path / "in" / "list.txt").write_text(f"{own}\n{foreign}\ns3://pictures/a.png\n")
    batches = Batches(
        new_key(operator, "night", read=[(tmp_path / "in").as_uri()], write=[(tmp_path / "out").as_uri()])
    )
    for source, out in (("in-private", "out"), ("in", "in/out")):
        assert batches.post(tmp_path / source, tmp_path / out, task="echo").json()["code"] == "input_refused"
    for source, refused in (("in", 1), ("in/list.txt", 2)):
        out = tmp_path / "out" / str(refused)
        assert batches.run(tmp_path / source, out, task="echo")["counts"]["succeeded"] == 1
        assert [x["code"] for x in json_lines(out / "errors.jsonl")] == ["input_refused"] * refused


def test_a_report_shows_no_picture_that_its_key_may_not_read(operator, tmp_path):
    fill(tmp_path / "private", 1)
    fill(tmp_path / "in", 1)
    Batches(operator).run(tmp_path / "private", tmp_path / "out", task="echo")
    reader = new_key(operator, "reader", read=[(tmp_path / "in").as_uri()], write=[(tmp_path / "out").as_uri()])
    assert Batches(reader).run(tmp_path / "in", tmp_path / "out", task="echo")["gone"] == 1
    assert (tmp_path / "out" / "report.html").read_text().count("data:image/jpeg") == 1


@pytest.mark.parametrize(
    ("name", "url", "write", "allowed"),
    [
        ("k", "s3://photos/cats/a.jpg", False, True),
        ("k", "S3://photos/cats/deep//a.jpg", False, True),
        ("k", "s3://photos/cats/", True, False),
        ("k", "s3://photos/", False, False),
        ("k", "s3://photos/cats-private/a.jpg", False, False),
        ("k", "s3://photos/cats/../dogs/a.jpg", False, False),
        ("k", "s3://photos/dogs/../cats/a.jpg", False, False),
        ("k", "s3://work/out/", True, True),
        ("k", "s3://work/store/inputs/a", False, False),
        ("operator", "s3://photos/dogs/a.jpg", False, True),
        ("operator", "s3://work//store/x/../results/a", False, False),
        ("operator", "s3://work/store/", True, False),
        ("operator", "file:///data/serve.json", False, False),
    ],
)
def test_grants(name, url, write, allowed):
    key = Key(name=name, read=["s3://photos/cats"], write=["s3://work/*"])
    try:
        Grants(key, Settings(data="/data"), "s3://work/store/").check(url, write=write)
    except JobError as error:
        assert (error.code, allowed) == ("input_refused", False)
    else:
        assert allowed


def test_a_batch_passes_over_the_store(operator, tmp_path):
    operator.run(picture())
    batch = Batches(operator).run(operator.site.settings.data / "blobs", tmp_path, task="echo")
    assert (batch["counts"]["total"], list(batch["passed_over"])) == (0, ["own_store"])


def test_a_key_s_limits(operator, gate):
    queued = new_key(operator, "queued", max_queued=2)
    job = {"task": "echo", "inputs": [{"text": "a"}], "params": {"gate": str(gate.path)}}
    first, _, refused = (queued.post("/v1/jobs", json=job) for _ in range(3))
    assert (refused.status_code, refused.headers["Retry-After"], "max_queued" in refused.text) == (429, "1", True)
    queued.post(f"/v1/jobs/{first.json()['id']}/cancel")
    assert queued.post("/v1/jobs", json=job).status_code == 202

    hasty = new_key(operator, "hasty", max_rate=1)
    refused = eventually(lambda: (reply := hasty.get("/v1/jobs")).status_code == 429 and reply)
    assert (refused.headers["Retry-After"], "max_rate" in refused.text) == ("1", True)
    assert queued.get("/v1/jobs").status_code == 200
    eventually(lambda: hasty.get("/v1/jobs").is_success)


def test_the_first_key_closes_a_keyless_service(site):
    site.values["keyless"] = "127.0.0.9/32=crawler"
    api = site.listen("serve")
    assert api.run(picture())["result"]["seen"] == [[RED]]
    secret = site.command("keys", "create", "crawler", "--read", "s3://photos/cats").stdout.strip()
    crawler = with_key(api, secret)
    assert api.get("/v1/jobs").status_code == 401
    assert not any(secret.encode() in file.read_bytes() for file in site.folder.rglob("*") if file.is_file())
    eventually(lambda: "private address" in crawler.run({"url": f"{api.base_url}/healthz"})["error"]["message"])

    job, neighbour = crawler.run("a"), Api(api.base_url, transport=httpx.HTTPTransport(local_address="127.0.0.9"))
    assert neighbour.job(job) == job
    assert neighbour.get("/v1/jobs", headers={"Origin": "https://other.example"}).status_code == 403

    successor = with_key(api, site.command("keys", "create", "crawler", "--replace").stdout.strip())
    assert (successor.job(job), crawler.get("/v1/jobs").status_code) == (job, 401)
    assert site.command("keys", "revoke", "crawler").stdout == "crawler: revoked\n"
    assert {client.get("/v1/jobs").status_code for client in (successor, neighbour, api)} == {401}


def test_a_fleet_s_first_key_goes_straight_to_redis(site):
    secret = site.start_valkey().command("keys", "create", "first", "--max-rate", 50).stdout.strip()
    site.values["key"] = secret  # As in the shell of someone who uses that key, and starts the service.
    api = with_key(site.listen("api"), secret)
    assert api.get("/v1/keys").status_code == 403
    assert (api.get("/v1/jobs").status_code, site.command("keys", "list").stdout) == (200, "first: max_rate 50\n")
    site.command("keys", "revoke", "first")
    eventually(lambda: api.get("/v1/jobs").status_code == 401)
