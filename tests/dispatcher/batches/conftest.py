import pytest

from tests.support.batches import BATCH_CATALOG, Batches
from tests.support.servers import Site

# Small parts and a small window, so that a few dozen inputs go the way that millions do.
SMALL = {"catalog": BATCH_CATALOG, "batch_window": 16, "part_rows": 10, "lease_seconds": 2, "retry_seconds": 0.01}


def start_fleet(site):
    batches = Batches(site.listen("api"))
    batches.site, batches.dispatcher = site, site.start("dispatcher")
    batches.worker = site.worker(batches.api, "colours")
    return batches


@pytest.fixture(scope="package")
def batches(tmp_path_factory):
    """An API, a dispatcher and a worker, which may use any test's folder."""
    settings = SMALL | {"allow": tmp_path_factory.getbasetemp(), "allow_networks": "127.0.0.1/32", "lease_seconds": 5}
    with Site(tmp_path_factory.mktemp("fleet"), **settings).start_valkey() as site:
        yield start_fleet(site)


@pytest.fixture
def own_site(tmp_path):
    """For a test that kills things. Nothing is running yet."""
    with Site(tmp_path, **SMALL, allow=tmp_path) as site:
        yield site


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "computed.log"
