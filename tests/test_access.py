"""Who may call."""

import pytest

from tests.support.inputs import RED, picture


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example:8000"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_with_no_key_only_this_machine_is_served(api, headers, status):
    assert api.get("/v1/jobs", headers=headers).status_code == status


@pytest.mark.parametrize("role", ["api", "serve"])
def test_beyond_loopback_needs_a_key(site, role):
    ended = site.start_valkey().command(role, "--host", "0.0.0.0", "--port", 0)
    assert (ended.returncode, "FRAMEQUEUE_KEY" in ended.stderr) == (1, True)


def test_a_key_guards_every_route(site):
    site.values["key"] = "sesame"
    api = site.listen("serve")
    good = {"Authorization": "Bearer sesame"}
    paths = api.get("/openapi.json", headers=good).json()["paths"]
    routes = {(method, path) for path in paths for method in paths[path]} | {("get", "/openapi.json")}
    open_routes = {("get", "/healthz"), ("get", "/readyz"), ("put", "/v1/uploads/{id}")}
    for headers in ({}, {"Authorization": "Bearer other"}):
        assert {x for x in routes if api.request(*x, headers=headers).status_code != 401} == open_routes

    upload = api.post("/v1/uploads", headers=good).json()
    assert api.put(upload["upload_url"], content=picture()).status_code == 204
    api.headers.update(good | {"Host": "pictures.example"})
    assert api.run({"url": upload["url"]})["result"]["seen"] == [[RED]]
    assert "private address" in api.run({"url": f"{api.base_url}/healthz"})["error"]["message"]
