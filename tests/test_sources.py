"""Inputs by address: local files and web servers."""

import socket

import pytest

from framequeue.jobs.errors import JobError
from framequeue.store.web import Web, permitted_addresses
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
