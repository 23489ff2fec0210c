import os
from pathlib import Path

import pytest

from tests.support.inputs import Gate
from tests.support.s3_servers import S3Server
from tests.support.servers import Site

os.environ["GOMP_SPINCOUNT"] = "1000"  # As in a worker: torch's idle threads would take the other lane's core.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith("FRAMEQUEUE_")]:
    del os.environ[name]  # The tests must never reach a developer's own service.

# Two processes take a group of tests at a time. These are one group, since they compute with torch and share tuned
# models. Any other folder or file, whose tests mostly wait and share servers, is a group of its own.
COMPUTING = (
    "captions/",
    "siglip/",
    "generate/",
    "neuron/",
    "test_manual",
    "test_cpu_backend",
    "the_demo",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        own = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.xdist_group("models" if any(x in item.nodeid for x in COMPUTING) else own))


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
