"""A bucket's notifications become jobs."""

import json
from urllib.parse import quote_plus, urlencode

import pytest

from tests.support.inputs import GREEN, RED, picture, web_server
from tests.support.receivers import Receiver
from tests.support.s3_servers import S3Server
from tests.support.servers import Api, Site, eventually, free_port


def notification(key, etag="1", name="ObjectCreated:Put"):
    s3 = {"bucket": {"name": "pictures"}, "object": {"key": quote_plus(key), "eTag": etag}}
    return {"Records": [{"eventName": name, "s3": s3}]}


def test_minio_s_own_notification_yields_a_job_and_its_webhook(site):
    port = free_port()
    with Receiver() as receiver:
        query = urlencode({"task": "echo", "params": '{"padding": 2}', "webhook": receiver.url})
        target = {"ENABLE": "on", "ENDPOINT": f"http://127.0.0.1:{port}/v1/events/s3?{query}", "AUTH_TOKEN": "sesame"}
        minio = S3Server(site, "minio", "pictures", {f"MINIO_NOTIFY_WEBHOOK_{x}_fq": y for x, y in target.items()})
        # The store is in the same bucket, so its own files are announced too.
        site.values.update(key="sesame", allow_networks="127.0.0.1/32", storage_url="s3://pictures/store")
        site.values.update(s3_endpoint_url=minio.url, s3_access_key=minio.access_key, s3_secret_key=minio.secret_key)
        api = Api(f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer sesame"})
        eventually(lambda: api.get("/healthz").is_success, alive=site.start("serve", "--port", port))
        rule = {"QueueArn": "arn:minio:sqs::fq:webhook", "Events": ["s3:ObjectCreated:*"]}
        minio.client.put_bucket_notification_configuration(
            Bucket="pictures", NotificationConfiguration={"QueueConfigurations": [rule]}
        )

        uploaded, key = api.run(picture()), "new/a b+c é%20.png"
        for count, colour in enumerate((RED, GREEN)):
            minio.client.put_object(Bucket="pictures", Key=key, Body=picture(colour))
            job = eventually(lambda count=count: receiver.taken[count:])[0].event["data"]
            assert (job["result"]["seen"], job["result"]["padding"], job["metadata"]["key"]) == ([[colour]], "xx", key)
        again = api.post(f"/v1/events/s3?{query}", json=notification(key, job["metadata"]["etag"]))
        assert again.json() == {"jobs": [job["id"]]}
        assert [x["id"] for x in api.get("/v1/jobs").json()["jobs"]][2:] == [uploaded["id"]]


def test_what_makes_no_job(api):
    quiet = [
        notification("a.png", name="s3:ObjectRemoved:Delete"),
        notification("a.png", name="s3:ObjectCreated:PutTagging"),
    ]
    quiet += [notification(key) for key in ("folder/", ".DS_Store", "a.xmp")] + [{"Event": "s3:TestEvent"}]
    for body in quiet:
        assert api.post("/v1/events/s3?task=echo", json=body).json() == {"jobs": []}


def test_refusals_name_the_cause(api):
    for query, body, cause in [
        ("task=echo", {"Type": "SubscriptionConfirmation"}, "no Records"),
        ("task=echo", {"Records": [{"eventName": "ObjectCreated:Put"}]}, "s3.bucket.name"),
        ("task=echo", {"Type": "Notification", "Message": "[1]"}, "no envelope"),
        ("task=echo", [notification("a.xmp")] * 1001, "1000 records"),
        ("task=echo&webhok=x", {"Records": []}, "webhok"),
        ("task=echo&params={", {"Records": []}, "params"),
        ("task=dance", {"Records": []}, "dance"),
    ]:
        reply = api.post(f"/v1/events/s3?{query}", json=body)
        assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text


def event_bridge(key, etag="1", kind="Object Created"):
    detail = {"bucket": {"name": "pictures"}, "object": {"key": key, "etag": etag}, "reason": "PutObject"}
    return {"version": "0", "source": "aws.s3", "detail-type": kind, "detail": detail}


def sns(message):
    return {"Type": "Notification", "TopicArn": "arn:aws:sns:eu-west-2:1:new", "Message": json.dumps(message)}


def sqs(message):
    return {"messageId": "1", "eventSource": "aws:sqs", "body": json.dumps(message)}


@pytest.fixture(scope="module")
def keyed(servers, tmp_path_factory):
    """An API that needs a key, and no worker."""
    minio = servers["minio"]
    s3 = {"s3_endpoint_url": minio.url, "s3_access_key": minio.access_key, "s3_secret_key": minio.secret_key}
    with Site(tmp_path_factory.mktemp("events"), key="sesame", allow_networks="127.0.0.1/32", **s3) as site:
        api = site.start_valkey().listen("api")
        api.headers["Authorization"] = "Bearer sesame"
        yield api


def jobs_of(api, body):
    return api.post("/v1/events/s3?task=echo", json=body).raise_for_status().json()["jobs"]


def test_an_event_makes_the_same_job_in_each_of_aws_s_envelopes(keyed):
    plain, bridged = notification("in/a.png"), event_bridge("in/a.png")
    (job,) = jobs_of(keyed, plain)
    for body in [
        bridged,
        sns(plain),
        {"Records": [{"EventSource": "aws:sns", "Sns": sns(plain)}]},  # As a Lambda function gets it.
        {"Records": [sqs(sns(plain)), sqs({"Event": "s3:TestEvent"})]},
        [sqs(bridged), sqs(event_bridge("in/b.png", kind="Object Deleted"))],  # From EventBridge Pipes.
        {"Messages": [{"Body": json.dumps(plain)}]},  # SQS's ReceiveMessage.
    ]:
        assert jobs_of(keyed, body) == [job], body


def test_event_bridge_s_key_may_be_encoded_or_not(keyed, servers):
    put = servers["minio"].client.put_object
    etags = {key: put(Bucket="pictures", Key=key, Body=key)["ETag"].strip('"') for key in ("x+y.png", "x y.png")}
    for given, key in [("x+y.png", "x+y.png"), ("x+y.png", "x y.png"), ("x%2By.png", "x+y.png"), ("x y.png",) * 2]:
        (id,) = jobs_of(keyed, event_bridge(given, etags[key]))
        assert keyed.job({"id": id})["metadata"]["key"] == key


def test_sns_is_asked_for_a_password_and_its_subscription_is_confirmed(keyed):
    visits = []
    with web_server(lambda request: visits.append(request.path) or (200, {}, b"")) as port, Api(keyed.base_url) as aws:
        body = json.dumps({"Type": "SubscriptionConfirmation", "SubscribeURL": f"http://127.0.0.1:{port}/?Token=1"})
        assert aws.post("/v1/events/s3?task=echo", content=body).headers["WWW-Authenticate"].startswith("Basic ")
        for query, password, status in [("echo", "wrong", 401), ("dance", "sesame", 422), ("echo", "sesame", 200)]:
            assert visits == []
            assert aws.post(f"/v1/events/s3?task={query}", content=body, auth=("sns", password)).status_code == status
        assert visits == ["/?Token=1"]
        assert aws.get("/v1/jobs", auth=("sns", "sesame")).status_code == 401


@pytest.mark.slow
def test_a_subscription_is_not_confirmed_on_a_private_network(site):
    visits = []
    with web_server(lambda request: visits.append(request.path) or (200, {}, b"")) as port:
        body = {"Type": "SubscriptionConfirmation", "SubscribeURL": f"http://127.0.0.1:{port}/"}
        assert site.start_valkey().listen("api").post("/v1/events/s3?task=echo", json=body).status_code == 403
    assert visits == []
