"""That every way of installing is pinned, and that `make` finds a Python or says what is wrong with it."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def pins(file, **system):
    wanted = map(Requirement, re.findall(r"(?m)^\w.*", (ROOT / file).read_text()))
    found = [x for x in wanted if not x.marker or x.marker.evaluate({"sys_platform": "linux", **system})]
    versions = {x.name: re.fullmatch(r"==([\w.]+)", str(x.specifier))[1] for x in found}
    assert len(versions) == len(found)
    return versions


def required(extra):
    for wanted in map(Requirement, PROJECT["project"]["optional-dependencies"][extra]):
        if wanted.name == "framequeue":
            for other in wanted.extras:
                yield from required(other)
        else:
            yield wanted
    yield from map(Requirement, PROJECT["project"]["dependencies"])


def unmet(extra, versions):
    met = {x for x in required(extra) if x.name in versions and versions[x.name] in x.specifier}
    return {x.name for x in set(required(extra)) - met}


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_pins_are_within_the_ranges(python, machine):
    system = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    assert not unmet("dev", pins("constraints.txt", **system)), "run `make pins`"


def test_neurons_pins_leave_out_only_what_its_image_has():
    versions = pins("constraints-neuron.txt")
    assert unmet("neuron", versions) == {"numpy", "transformers"} and "torch" not in versions


def test_what_the_pinned_packages_need_is_pinned_too():
    versions, waiting, seen = pins("constraints.txt"), set(required("dev")), set()
    while waiting:
        seen.add(wanted := waiting.pop())
        name = canonicalize_name(wanted.name)
        assert name in versions, "run `make pins`"
        if (installed := distribution(name)).version == versions[name]:  # `make test-newest` has others.
            for need in set(map(Requirement, installed.requires or [])) - seen:
                if not need.marker or any(need.marker.evaluate({"extra": x}) for x in ["", *wanted.extras]):
                    waiting.add(need)


@pytest.mark.parametrize(
    "file", ["README.md", "Makefile", *(x.relative_to(ROOT) for x in ROOT.glob("*/*Dockerfile"))], ids=str
)
def test_every_install_line_takes_the_pins(file):
    lines = re.findall(r"(?<!uv )pip install .*", (ROOT / file).read_text().replace("\\\n", ""))
    assert lines and all(re.search(r" (-c|--constraint) \S*constraints(-neuron)?\.txt ", line) for line in lines)
    assert all("==" in wanted for wanted in PROJECT["build-system"]["requires"])


def make(folder, *arguments, **pythons):
    """In a copy, with only these Pythons on PATH. Each is ours after a line of code that changes it."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    for name, change in pythons.items():
        (folder / name).write_text(f"#!{sys.executable}\nimport sys\n{change}\nexec(sys.argv[2])\n")
        (folder / name).chmod(0o755)
    command = [shutil.which("make"), *arguments]
    return subprocess.run(command, cwd=folder, env={"PATH": str(folder)}, capture_output=True, text=True)


OLD, NO_VENV = "sys.version_info = (3, 10, 12)", "sys.modules['ensurepip'] = None"


@pytest.mark.parametrize(
    ("pythons", "advice"),
    [({}, "Install Python 3.11"), ({"python3": OLD}, "Install Python 3.11"), ({"python3": NO_VENV}, "python3-venv")],
    ids=["none", "old", "no venv"],
)
def test_make_says_what_is_wrong_with_the_python(tmp_path, pythons, advice):
    ended = make(tmp_path, "demo", **pythons)
    assert ended.returncode and advice in ended.stderr and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("first", [OLD, NO_VENV, "sys.version_info = (3, 99, 0)"], ids=["old", "no venv", "untested"])
def test_make_passes_over_a_python_for_a_better_one(tmp_path, first):
    pythons = {"python3": first, "python3.12": "sys.version_info = (3, 12, 0)"}
    assert "python3.12 -m venv" in make(tmp_path, "--dry-run", **pythons).stdout
