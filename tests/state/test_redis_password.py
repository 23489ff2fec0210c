"""A Redis password may be written into its address as it is, and no part of it is ever shown."""

import pytest
from redis.connection import parse_url

from framequeue.local.valkey import find_program
from framequeue.settings import Settings
from tests.support.servers import CACHE, eventually, free_port


@pytest.mark.parametrize("password", ["sesame/open", "sesame?open", "sesame#open", "[sesame]open", "se@same/open"])
def test_it_is_read_whole(password):
    read = parse_url(Settings(redis_url=f"redis://me:{password}@127.0.0.1:1/2").redis_url)
    assert read == {"username": "me", "password": password, "host": "127.0.0.1", "port": 1, "db": 2}


@pytest.mark.parametrize("address", ["redis://:sesame/abracadabra@127.0.0.1:{}", "redis://:sesame/abracadabra"])
@pytest.mark.parametrize("command", [["doctor"], ["keys", "list"]], ids=" ".join)
def test_no_error_shows_a_part_of_it(site, command, address):
    site.values["redis_url"] = address.format(free_port())
    ended = site.command(*command)
    del site.values["redis_url"]
    said = ended.stdout + ended.stderr
    assert ended.returncode == 1 and "FRAMEQUEUE_REDIS_URL" in said
    assert "sesame" not in said and "abracadabra" not in said


def test_a_service_runs_with_it(site):
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "sesame/open", "--dir", site.folder]
    site.spawn([find_program(site.folder, CACHE), *options, "--logfile", "log", "--save", ""])
    eventually(lambda: (log := site.folder / "log").exists() and "Ready to accept" in log.read_text())
    site.values |= {"redis_url": f"redis://:sesame/open@127.0.0.1:{port}/0", "redis_may_forget": True}
    site.worker(api := site.listen("api"))
    assert api.run("a")["status"] == "succeeded"
