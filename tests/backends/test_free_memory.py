"""Free memory within a control group, whose files are laid out here as the kernel has them."""

from types import SimpleNamespace

import pytest

from framequeue.backends.cpu import machine

V2 = {"memory.max": "8000", "memory.current": "7000", "memory.stat": "anon 5500\nactive_file 500\ninactive_file 1000"}
V1 = {
    "memory/memory.limit_in_bytes": "8000",
    "memory/memory.usage_in_bytes": "7000",
    "memory/memory.stat": "inactive_file 1\ntotal_active_file 500\ntotal_inactive_file 1000",
}


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/", V2, 2500),
        ("0::/", V2 | {"memory.max": "max"}, 50_000),
        ("0::/", V2 | {"memory.max": "90000"}, 50_000),
        ("0::/", V2 | {"memory.max": "5000"}, 0),
        ("0::/slice/unit", {f"slice/{name}": x for name, x in V2.items()} | {"slice/unit/memory.max": "max"}, 2500),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", V1, 2500),
        ("", {}, 50_000),
    ],
    ids=["container", "no limit", "the host has less", "over its limit", "a parent's limit", "version 1", "none"],
)
def test_what_is_in_use_is_not_free_but_cached_files_are(tmp_path, monkeypatch, own, files, free):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50_000))
    assert machine.free_memory() == free
