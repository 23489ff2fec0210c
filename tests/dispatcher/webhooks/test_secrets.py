"""Passwords and signatures in addresses are used, and never shown."""

import base64

from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from tests.support.receivers import Receiver, delivery_of
from tests.support.state import Records

SIGNED = "https://ann:hunter2@files.example/a.jpg?v=3&X-Amz-Signature=0badf00d"


def shows_a_secret(text):
    return "hunter2" in text or "0badf00d" in text


def test_a_delivery_as_shown(api, receiver):
    receiver.answer = lambda post: (410, {}, f"Cannot POST {post.path}".encode())
    job = api.submit("a", webhook=f"http://ann:hunter2@127.0.0.1:{receiver.port}/hook?order=7&sig=0badf00d")
    delivery = delivery_of(api, job, lambda x: x["tries"])
    assert delivery["url"] == f"{receiver.url}/hook?order=7"
    assert delivery["tries"][0]["reply"] == "Cannot POST /hook?order=7"
    (post,) = receiver.posts
    assert post.path == "/hook?order=7&sig=0badf00d"
    assert base64.b64decode(post.headers["Authorization"].split()[1]) == b"ann:hunter2"


def test_a_refusal(api):
    for path in ("/v1/jobs", "/openai/v1/embeddings"):
        given = {"task": "echo", "inputs": [{"text": "a"}]} if path == "/v1/jobs" else {"input": "a"}
        refusal = api.post(path, json=given | {"model": SIGNED})
        assert "files.example/a.jpg?v=3" in refusal.text and not shows_a_secret(refusal.text)


def test_the_body_for_a_job_whose_stored_error_quotes_its_address(site):
    site.values.update(allow_networks="127.0.0.1/32")
    records = Records(site.start_valkey().settings)
    with Receiver() as receiver:
        records.submit([NewJob("0" * 32, "echo", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", webhook=receiver.url)])
        error = b'{"code":"model_error","message":"cannot open \\"%s\\""}' % SIGNED.encode()
        records.commit([Outcome(claim, "failed", error) for claim in records.claim("m", 1, 2).claims])
        site.start("dispatcher")
        event = receiver.about({"id": "0" * 32}).event
    assert event["data"]["error"]["message"] == 'cannot open "https://files.example/a.jpg?v=3"'
