import pytest

from tests.support.receivers import Receiver
from tests.support.servers import Site


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    """A `serve` with no key, whose retries are quick."""
    settings = {
        "retry_seconds": 0.02,
        "lease_seconds": 5,
        "webhook_timeout": 3,
        "allow": tmp_path_factory.getbasetemp(),
    }
    with Site(tmp_path_factory.mktemp("webhooks"), **settings) as site:
        api = site.listen("serve", "--model", "echo")
        api.site = site
        yield api


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
