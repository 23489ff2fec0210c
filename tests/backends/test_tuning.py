"""How the faster engine is chosen, with made-up times and a made-up neighbour."""

import itertools
import math
import os
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest

from framequeue.backends.base import Workload
from framequeue.backends.cpu import contest, tuning
from framequeue.backends.cpu.backend import CpuBackend
from framequeue.backends.cpu.engines import ENGINES
from framequeue.backends.cpu.subjects import EAGER, Subject
from framequeue.catalog import load_catalog
from framequeue.settings import Settings

PROMISING, OTHER, FLOATS = "openvino-int8", "onnxruntime-int8", "openvino-bf16"


class Machine:
    """Its clock moves only by what the engines say that they take."""

    def __init__(self, monkeypatch):
        self.now, self.quiet, self.turns = 0, True, []
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(contest, "is_quiet", lambda threads: self.quiet)
        monkeypatch.setattr(tuning, "gc", Mock())  # After other tests, each collection takes most of a second.

    def work(self, name, *seconds):
        times = itertools.cycle(seconds)

        def run():
            self.now += next(times)
            self.turns.append(name)
            return np.ones((2, 2))

        return run


class Engines(Subject):
    def __init__(self, machine, seconds):
        self.machine, self.seconds = machine, seconds

    def prepare(self, folder):
        for name in self.seconds:
            (folder / ENGINES[name].files).mkdir()
        return list(self.seconds)

    def workload(self, engine, folder):
        assert engine == EAGER or (folder / ENGINES[engine].files).is_dir()
        work = self.machine.work(engine, self.seconds.get(engine, 10))
        return Workload(work, lambda: work()[:1], work)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def start(machine, tmp_path):
    """Gives the winner, and the engines' files that are left."""

    def started(seconds):
        backend = CpuBackend(load_catalog(None)["siglip-base"], Settings(cache=tmp_path), lambda step: None)
        with backend._tuned("net", Engines(machine, seconds), folder := tmp_path / "net") as outcome:
            return outcome.winner, {files.name for files in folder.iterdir() if files.is_dir()}

    return started


@pytest.mark.parametrize(
    ("challenger", "wins", "rounds"),
    [([0.5], True, 1), ([2], False, 1), ([0.9], True, 3), ([0.99], False, 3), ([0.7, 1.3], None, contest.MOST_ROUNDS)],
)
def test_a_challenger_wins_only_by_more_than_the_noise(machine, challenger, wins, rounds):
    assert contest.outruns(machine.work("c", *challenger), machine.work("h", 1), lambda: True) is wins
    assert "".join(machine.turns) == ("chhc" * rounds)[: 2 * rounds]


def test_a_round_during_which_the_machine_grew_busy_does_not_count(machine):
    quiet = itertools.chain([True, False], itertools.repeat(True))
    assert contest.outruns(machine.work("c", 1), machine.work("h", 9, 0.5), lambda: next(quiet)) is False


def test_no_luck_decides_a_close_contest():
    random = np.random.default_rng(0)

    def outcome(gain):
        gains = list(random.normal(math.log(gain), 0.05, contest.MOST_ROUNDS))
        verdicts = (contest.verdict(gains[: rounds + 1]) for rounds in range(len(gains)))
        return next((wins for wins in verdicts if wins is not None), None)

    assert sum(outcome(1.15) is False for _ in range(1000)) < 20
    assert sum(outcome(0.95) is True for _ in range(1000)) < 20


def test_a_quiet_machine_chooses_once(machine, start):
    assert start({PROMISING: 1.2, OTHER: 1, FLOATS: 1.1}) == (OTHER, {OTHER})
    machine.turns.clear()
    assert (start({}), machine.turns) == ((OTHER, {OTHER}), [])


def test_a_choice_made_on_a_busy_machine_does_not_stick(machine, start):
    machine.quiet = False
    for _ in range(2 * tuning.MOST_CONTESTS):
        assert start({PROMISING: 1, OTHER: 5}) == (PROMISING, {PROMISING, OTHER})
    machine.quiet = True
    assert start({PROMISING: 1.2, OTHER: 1}) == (OTHER, {OTHER})


def test_an_engine_that_is_far_slower_is_timed_only_once(machine, start):
    assert start({PROMISING: 1, OTHER: 2}) == (PROMISING, {PROMISING})
    assert machine.turns.count(OTHER) == 2  # Alone, and on all the samples.


def test_a_machine_that_is_always_noisy_is_not_timed_for_ever(machine, start, monkeypatch):
    contests = []
    monkeypatch.setattr(contest, "outruns", lambda *_: contests.append(1))
    for _ in range(2 * tuning.MOST_CONTESTS):
        outcome = start({PROMISING: 1, OTHER: 1})
    assert (outcome, len(contests)) == ((PROMISING, {PROMISING}), tuning.MOST_CONTESTS)


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to a core")
def test_a_neighbour_on_the_same_core_is_noticed():
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    listen = "from framequeue.backends.cpu.contest import is_quiet; print(is_quiet(1))"
    with subprocess.Popen([sys.executable, "-uc", f"{pin}; print()\nwhile True: pass"], stdout=subprocess.PIPE) as hog:
        try:
            hog.stdout.readline()
            assert subprocess.check_output([sys.executable, "-c", f"{pin}; {listen}"], text=True).strip() == "False"
        finally:
            hog.kill()
