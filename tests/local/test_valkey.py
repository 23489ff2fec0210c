"""The private Valkey starts again after a power cut, and after its program is deleted."""

import shutil

import pytest
import redis

from framequeue.cli.doctor import examine
from framequeue.local.valkey import Valkey
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from tests.support.servers import CACHE


@pytest.fixture
def valkey(tmp_path):
    """Killed, with one key in its log."""
    valkey = Valkey(tmp_path / "valkey", CACHE)
    started(valkey).set("kept", b"ends in zeros\0\0")
    valkey.process.stop()
    (valkey.log,) = tmp_path.glob("valkey/appendonlydir/*.incr.aof")
    yield valkey
    valkey.stop()


def started(valkey):
    valkey.keep_running()
    return redis.Redis.from_url(valkey.url)


def concerns(data):
    found = examine(Settings(data=data))
    return [(x.level, x.text) for x in found if x.area == "redis" and x.level != "ok"]


@pytest.mark.parametrize(
    ("unfinished", "zeros"),
    [
        (b"", 1),
        (b"", 2**21 + 5),
        (b"*3\r\n$3\r\nSET\r\n$4\r\nlost\r\n$9\r\nabc", 4096),
        (b"*3\r", 4096),
        (b"*1\r\n$5\r\nMULTI\r\n*2\r\n$3\r\nDEL\r\n$4\r\nkept\r\n", 4096),
    ],
    ids=["one", "many", "in a value", "in a header", "in a transaction"],
)
def test_a_tail_of_zeros_is_cut_and_a_copy_is_kept(valkey, tmp_path, unfinished, zeros):
    valkey.log.write_bytes(damaged := valkey.log.read_bytes() + unfinished + bytes(zeros))
    assert concerns(tmp_path) == [("note", f"{valkey.log} ends in {zeros:,} zeros, as after a power cut")]
    started(valkey).set("later", "1")
    valkey.process.stop()
    assert started(valkey).mget("kept", "lost", "later") == [b"ends in zeros\0\0", None, b"1"]
    assert [copy.read_bytes() for copy in tmp_path.glob("valkey/*.damaged-*")] == [damaged]
    assert concerns(tmp_path) == []


def test_other_damage_is_left_alone_and_doctor_names_it(valkey, tmp_path):
    sound = valkey.log.read_bytes()
    valkey.log.write_bytes(damaged := sound + bytes(64) + sound)
    with pytest.raises(SetupError, match="Bad file format"):
        valkey.keep_running()
    ((level, text),) = concerns(tmp_path)
    assert (level, "Bad file format" in text, valkey.log.read_bytes()) == ("fault", True, damaged)
    valkey.log.write_bytes(sound)
    assert started(valkey).exists("kept") and concerns(tmp_path) == []


@pytest.mark.slow
def test_it_starts_again_after_the_cache_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    (cache := tmp_path / "cache").mkdir()
    (CACHE / "conda").mkdir(parents=True, exist_ok=True)
    (cache / "conda").symlink_to(CACHE / "conda")  # Spares the downloads.
    valkey = Valkey(tmp_path / "valkey", cache)
    try:
        started(valkey).set("kept", "1")
        for deleted in ("programs", "programs/*/bin"):
            shutil.rmtree(next(cache.glob(deleted)))
            valkey.process.stop()
            assert started(valkey).get("kept") == b"1"
    finally:
        valkey.stop()
