import pytest

from tests.models.siglip.reference import Reference
from tests.support.servers import Site


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """A `serve` with default settings and real weights."""
    with Site(tmp_path_factory.mktemp("siglip")) as site:
        yield site.listen("serve")


@pytest.fixture(scope="package")
def reference():
    return Reference("siglip-base")
