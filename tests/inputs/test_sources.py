"""Inputs by address: local files and web servers."""

import socket
from ipaddress import ip_network

import pytest

from framequeue.inputs.sources import Sources
from framequeue.inputs.web import Web, permitted_addresses
from framequeue.schema.errors import JobError
from framequeue.storage.blobs import Blobs
from tests.support.inputs import GREEN, RED, picture, web_server


def resolving_to(monkeypatch, address):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (address, 0))])


def test_files_only_under_allowed_folders(api, shared_site):
    inside, outside = shared_site.folder / "allowed" / "a #1 100%.png", shared_site.folder / "allowed-not.png"
    inside.write_bytes(picture(GREEN))
    outside.write_bytes(picture())
    (link := inside.with_name("link.png")).symlink_to(outside)
    assert api.run({"url": inside.as_uri()})["result"]["seen"] == [[GREEN]]
    for url in (outside.as_uri(), link.as_uri(), f"{inside.parent.as_uri()}/../{outside.name}"):
        reply = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": url}]})
        assert (reply.status_code, "--allow" in reply.json()["detail"]) == (403, True)


def test_a_download_follows_redirects(api):
    def answer(request):
        return (200, {}, picture()) if request.path == "/b?c=%2F" else (302, {"Location": "/b?c=%2F"}, b"")

    with web_server(answer) as port:
        assert api.run({"url": f"http://127.0.0.1:{port}/a"})["result"]["seen"] == [[RED]]


def test_passing_faults_are_retried(api):
    answers = iter([(503, {}, b""), (200, {"Content-Length": 9999}, b"cut"), (200, {}, picture())])
    with web_server(lambda _: next(answers)) as port:
        job = api.run({"url": f"http://127.0.0.1:{port}/a"})
    assert (job["status"], job["attempts"], job["error"]) == ("succeeded", 3, None)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((404, {}, b""), "input_not_found"),
        ((403, {}, b""), "input_refused"),
        ((200, {}, b"<html>Sign in</html>"), "unsupported_media"),
        ((302, {"Location": "/again"}, b""), "input_refused"),
        ((302, {"Location": "file:///nowhere"}, b""), "input_refused"),
    ],
)
def test_lasting_faults_are_not_retried(api, answer, code):
    with web_server(lambda _: answer) as port:
        job = api.run({"url": f"http://127.0.0.1:{port}/a?signature=secret"})
    assert (job["error"]["code"], job["attempts"]) == (code, 1)
    assert "secret" not in job["error"]["message"]


def test_loopback_is_refused_unless_allowed():
    asked = []
    with web_server(asked.append) as port, pytest.raises(JobError, match="private address"):
        Web([], 1000).download(f"http://127.0.0.1:{port}/")
    assert asked == []


def test_each_redirect_is_checked(api):
    with web_server(
        lambda request: (302, {"Location": f"http://127.0.0.2:{request.server.server_port}/"}, b"")
    ) as port:
        assert "127.0.0.2 is a private address" in api.run({"url": f"http://127.0.0.1:{port}/"})["error"]["message"]


@pytest.mark.parametrize("address", ["10.1.2.3", "192.168.0.9", "169.254.1.1", "::1", "::ffff:127.0.0.1", "fd00::1"])
def test_a_name_that_resolves_to_a_private_address(monkeypatch, address):
    resolving_to(monkeypatch, address)  # Only the check runs here; nothing is connected to.
    with pytest.raises(JobError, match="private address"):
        permitted_addresses("pictures.example", [])


@pytest.mark.parametrize("url", ["http://user:hunter2/more@127.0.0.1/a.png", "http://user:hunter2@[::1/a.png"])
def test_the_refusal_of_an_address_quotes_no_password(api, url):
    reply = api.post("/v1/jobs", json={"task": "echo", "inputs": [{"url": url}]})
    assert (reply.json()["code"], "hunter2" in reply.text) == ("invalid_input", False)


@pytest.mark.parametrize(
    "answer",
    [
        b"GET /a?sig=hunter2 HTTP/1.1\r\n\r\n",
        b"HTTP/1.1 403 /a?sig=hunter2 has expired\r\n\r\n",
        b"HTTP/1.1 302 Found\r\nLocation: http://user:hunter2/more@127.0.0.1/\r\n\r\n",
    ],
)
def test_a_fault_quotes_nothing_of_a_server_that_repeats_the_address(answer):
    def reply(request):
        request.wfile.write(answer)
        return 200, {}, b""

    with web_server(reply) as port, pytest.raises(JobError) as raised:
        Web([ip_network("127.0.0.1/32")], 1000).download(f"http://user:hunter2@127.0.0.1:{port}/a?sig=hunter2")
    assert "127.0.0.1" in raised.value.message and "hunter2" not in raised.value.message


@pytest.mark.parametrize("bucket", ["pictures", "user:hunter2@pictures"])
def test_a_fault_of_s3_quotes_no_password(site, bucket):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.values["s3_endpoint_url"] = f"http://user:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        site.values.update(s3_access_key="user", s3_secret_key="password", s3_region="us-east-1")
        with pytest.raises(JobError) as raised:
            Sources(site.settings, Blobs(site.settings)).open(f"s3://{bucket}/a.png")
    assert "pictures" in raised.value.message and "hunter2" not in raised.value.message
