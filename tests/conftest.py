import os
from pathlib import Path

import pytest

from tests.support.inputs import Gate
from tests.support.s3_servers import S3Server
from tests.support.servers import NO_AWS, Site

os.environ["GOMP_SPINCOUNT"] = "1000"  # As in a worker: torch's idle threads would take the other lane's core.
for name in [name for name in os.environ if name.startswith(("FRAMEQUEUE_", "AWS_"))]:
    del os.environ[name]  # The tests must never reach a developer's own service or account.
os.environ |= NO_AWS

pytest_plugins = ["tests.support.usage"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes each take a group at a time. Tests that share tuned models, or servers, are one group."""
    for item in items:
        shares_servers = item.path.parent != Path(__file__).parent and item.path.with_name("conftest.py").exists()
        own = str((item.path.parent if shares_servers else item.path).relative_to(Path(__file__).parent))
        item.add_marker(pytest.mark.xdist_group("computing" if item.get_closest_marker("computing") else own))


@pytest.fixture
def site(tmp_path):
    """Nothing is running yet. Leases and back-off are short, so that recovery is quick."""
    with Site(tmp_path, lease_seconds=2, retry_seconds=0.01) as site:
        yield site


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "allowed").mkdir()
    settings = {"allow": folder / "allowed", "allow_networks": "127.0.0.1/32", "max_file_bytes": 30_000_000}
    with Site(folder, retry_seconds=0.01, lease_seconds=5, model_timeout=3, **settings).start_valkey() as site:
        yield site


@pytest.fixture(scope="session")
def api(shared_site):
    """An API with one worker, of the model `echo`."""
    api = shared_site.listen("api")
    shared_site.worker(api)
    return api


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Real S3 servers, each with the bucket `pictures`."""
    with Site(tmp_path_factory.mktemp("s3")) as site:
        yield {kind: S3Server(site, kind, "pictures") for kind in ("minio", "seaweedfs")}


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
