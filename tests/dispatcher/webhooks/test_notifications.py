"""A bucket's notifications become jobs."""

from urllib.parse import quote_plus, urlencode

from tests.support.inputs import GREEN, RED, picture
from tests.support.receivers import Receiver
from tests.support.s3_servers import S3Server
from tests.support.servers import Api, eventually, free_port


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
        ("task=echo&webhok=x", {"Records": []}, "webhok"),
        ("task=echo&params={", {"Records": []}, "params"),
        ("task=dance", {"Records": []}, "dance"),
    ]:
        reply = api.post(f"/v1/events/s3?{query}", json=body)
        assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text
