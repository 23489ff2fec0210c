"""A role may start at any moment of Redis's own start."""

from contextlib import suppress

from redis import ConnectionError

from framequeue.local import valkey
from framequeue.state import jobs
from framequeue.state.connection import State
from framequeue.threads import in_background
from tests.support.servers import Site, eventually


def is_loading(redis):
    with suppress(ConnectionError):
        return redis.info()["loading"]


def test_a_redis_that_is_still_reading_its_log_is_not_taken_for_one_with_none(tmp_path, monkeypatch):
    with Site(tmp_path).start_valkey() as site, site.redis() as redis:
        redis.eval("for i = 1, 300000 do redis.call('INCR', 'count') end", 0)
        site.valkey.process.stop()
        monkeypatch.setitem(valkey.OPTIONS, "key-load-delay", "50")  # Microseconds for each command in the log.
        starting = in_background(site.valkey.keep_running)
        eventually(lambda: is_loading(redis))

        state = State(site.settings)
        assert is_loading(redis)
        redis.config_set("key-load-delay", 0)
        starting.result()
        assert state.run(jobs.get("job_0")) is None
