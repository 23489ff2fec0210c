"""Who may call a service that has no keys, and which Redis it will use."""

import pytest

from framequeue.schema.errors import SetupError
from tests.support.state import Records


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


@pytest.mark.parametrize(
    ("command", "cause", "may_be_accepted"),
    [
        ("CONFIG SET maxmemory-policy volatile-lru", "noeviction", False),
        ("CONFIG SET appendonly no", "FRAMEQUEUE_REDIS_MAY_FORGET", True),
        ("SET fq:format 2", "newer framequeue", False),
    ],
)
def test_a_redis_that_cannot_keep_jobs_is_refused(site, command, cause, may_be_accepted):
    site.start_valkey().redis().execute_command(*command.split())
    ended = site.command("dispatcher")
    assert (ended.returncode, cause in ended.stderr) == (1, True)
    site.values["redis_may_forget"] = "true"
    if may_be_accepted:
        assert Records(site.settings).get("nothing") is None
    else:
        with pytest.raises(SetupError, match=cause):
            Records(site.settings)
