"""Each kind of Redis is served, or refused by name."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from redis import ConnectionError

from framequeue.local import valkey
from framequeue.state import jobs
from framequeue.state.connection import State
from framequeue.state.errors import UnsafeRedis
from framequeue.state.redis_checks import ACL_RULES, find_problem
from framequeue.threads import in_background
from tests.support.inputs import picture
from tests.support.redis_servers import Node
from tests.support.servers import Site, eventually, free_port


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


def refusal(site, url):
    site.values["redis_url"] = url
    with pytest.raises(UnsafeRedis) as refused:
        State(site.settings)
    return str(refused.value)


def user(node, rules):
    node.client.execute_command("ACL", "SETUSER", "fq", "reset", "on", ">sesame", *rules.split())
    return node.url.replace("//", "//fq:sesame@")


@pytest.mark.slow
def test_a_cluster_and_a_sentinel(site):
    cluster = Node(site, "--cluster-enabled", "yes", "--cluster-port", free_port())
    assert "is a cluster" in refusal(site, cluster.url)
    assert "is a Sentinel" in refusal(site, Node(site, "--sentinel").url)
    site.values["redis_url"] = "sentinel://127.0.0.1:1;sentinel://127.0.0.1:2"
    ended = site.command("dispatcher")
    del site.values["redis_url"]
    assert "Sentinel is not supported" in ended.stderr and "Traceback" not in ended.stderr


def test_an_old_version():
    old = SimpleNamespace(info=lambda: {"redis_version": "6.2.14", "aof_enabled": 1})
    assert "version 6.2.14; use Redis 7" in find_problem(old, may_forget=False)


def test_each_right_that_a_user_lacks_and_a_server_with_no_log(site):
    node = Node(site)
    for change, lack in [
        ("-info", "run INFO"),
        ("resetchannels", "use the channels"),
        ("-@scripting", "run scripts"),
        ("resetkeys ~fq:*", "use Celery's keys"),
        ("resetkeys ~cache:*", "use the keys"),
    ]:
        assert f"may not {lack}" in refusal(site, user(node, f"{ACL_RULES} {change}"))
    assert "ElastiCache has no such setting" in refusal(site, user(node, ACL_RULES))


def test_a_replica_is_waited_for_by_name(site):
    node = Node(site, "--appendonly", "yes", "--replicaof", "127.0.0.1", Node(site).port)
    site.values["redis_url"] = node.url
    state = State(site.settings)
    with pytest.raises(ConnectionError, match="is a replica"):
        state.run(jobs.get("job_0"))
    node.client.replicaof("NO", "ONE")
    assert eventually(lambda: node.client.info()["aof_enabled"]) and state.run(jobs.get("job_0")) is None


@pytest.mark.slow
def test_the_manual_s_acl_is_enough(site):
    assert ACL_RULES in (Path(__file__).parents[2] / "docs/redis.md").read_text()
    node = Node(site, "--appendonly", "yes")
    site.values["redis_url"] = user(node, ACL_RULES)
    site.start("dispatcher")
    site.worker(api := site.listen("api"))
    job = api.run(picture())
    assert api.get(f"/v1/jobs/{job['id']}/thumbnail").status_code == 200
    eventually(lambda: "brpop" in {x["cmd"] for x in node.client.client_list()})
    assert {x["object"] for x in node.client.acl_log()} <= {"config|get"}
