"""Fixtures for tests that use a service as people do: through the client, the dashboard or OpenAI's package."""

import secrets
from pathlib import Path

import pytest

from framequeue import Client
from tests.support.servers import Site, eventually

CATALOG = Path(__file__).with_name("usage_catalog.toml")
KEY = "the-operators-key"


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A `serve` of the stand-ins. This client of it has the operator's key."""
    folder = tmp_path_factory.mktemp("usage")
    (folder / "allowed").mkdir()
    settings = {"catalog": CATALOG, "key": KEY, "allow": folder / "allowed", "allow_networks": "127.0.0.1/32"}
    with Site(folder, **settings, lease_seconds=5) as site:
        api = site.listen("serve", "--model", "palette", "--model", "parrot")
        api.site, api.url, api.headers["Authorization"] = site, str(api.base_url).rstrip("/"), f"Bearer {KEY}"
        eventually(lambda: api.get("/readyz").is_success)
        yield api


@pytest.fixture
def folder(service):
    (made := service.site.folder / "allowed" / secrets.token_hex(4)).mkdir()
    return made


@pytest.fixture
def key(service, folder):
    """A new one, which sees only this test's jobs and may use its `folder`."""
    grant = [folder.as_uri()]
    made = service.post("/v1/keys", json={"name": f"k{folder.name}", "read": grant, "write": grant})
    return made.raise_for_status().json()["secret"]


@pytest.fixture
def client(service, key):
    with Client(service.url, key) as client:
        yield client


def jobs_of(client):
    return client.request("GET", "/v1/jobs?limit=1000").json()["jobs"]
