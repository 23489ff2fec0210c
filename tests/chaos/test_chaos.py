"""The short chaos run, and the proof that it can fail."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.chaos.rig import ROOT

SHORT = ["--jobs", "1000", "--rate", "50", "--lease", "3", "--calm", "0.3", "--overlap", "1"]
# test_worker.py has the children's other faults.
SOME = ["kill_worker_and_time_recovery", "freeze_worker_past_its_lease", "kill_model", "kill_api", "kill_dispatchers"]
SOME += ["kill_redis", "freeze_redis", "fill_redis_memory", "fill_redis_disk", "store_errors", "store_stalls"]
SOME += ["lose_redis_replies", "store_stays_away", "another_key_floods_and_hangs"]
TOKEN_CHECK = "if holds(id, outcome.token) then"


def chaos(*arguments, **variables):
    command = [sys.executable, "-m", "tests.chaos", *SHORT, *arguments]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    return ended.returncode, ended.stdout + ended.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_promise_holds_through_faults_of_every_part():
    code, report = chaos("--faults", str(len(SOME)), "--only", *SOME)
    assert code == 0, report


@pytest.mark.slow
def test_it_fails_without_the_token_check_in_the_commit(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    script = tmp_path / "src/framequeue/state/lua/attempts.lua"
    source = script.read_text()
    assert source.count(TOKEN_CHECK) == 1
    script.write_text(source.replace(TOKEN_CHECK, "if job_fields(id, 'status') == 'running' then"))
    only = ["--jobs", "1", "--faults", "1", "--only", "freeze_worker_past_its_lease"]
    code, report = chaos(*only, PYTHONPATH=str(tmp_path / "src"), TMPDIR=str(tmp_path))
    assert (code, "a worker that had lost its claim decided a job" in report) == (1, True), report
