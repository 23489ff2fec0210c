"""Whatever is done to a source and its batches, an input that had rows and still exists has rows, of one version.

Each run is a dispatcher's own process, on a real Redis with a real worker. It is killed, or its batch is canceled,
just after a chosen change to the output.
"""

import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from itertools import count

import pyarrow.parquet
import pytest
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from framequeue.catalog import load_catalog
from framequeue.dispatcher.batches import report
from framequeue.dispatcher.batches.batch_runner import BatchRunner
from framequeue.outputs.hold import HOLD
from framequeue.state.batches import Lease, end_all_leases, steer
from framequeue.storage.folder import FolderDriver
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from tests.dispatcher.batches.conftest import SMALL
from tests.support.batches import Batches, colour
from tests.support.effort import examples
from tests.support.inputs import picture, video
from tests.support.servers import Site

pytestmark = pytest.mark.generated

NAMES = st.sampled_from([f"{folder}/{name}" for folder in "ab" for name in "pqrst"])
# As the colours of its rows: nothing for a broken file, one for a picture, and more for a video's segments.
CONTENTS = st.lists(st.integers(0, 4), max_size=3).map(lambda numbers: [colour(number) for number in numbers])
PARAMS = {"segment_seconds": 1, "frames": 1}


def dispatch(settings, stop, after):
    queue, changes = Queue(settings), count(1)
    queue.state.run(end_all_leases())
    lease = Lease.claim(queue.state)

    def watched(change):
        def call(place, name, *arguments):
            version = change(place, name, *arguments)
            if stop and name != HOLD and next(changes) == after:
                os.kill(os.getpid(), signal.SIGKILL) if stop == "kill" else queue.state.run(steer(lease.id, "cancel"))
            return version

        return call

    FolderDriver.write, FolderDriver.delete = watched(FolderDriver.write), watched(FolderDriver.delete)
    report.SAMPLED_PARTS = 0  # Thumbnails would cost each run a decoder process.
    BatchRunner(settings, queue, Router(load_catalog(settings.catalog)), None, lease, threading.Event()).run()


class Library(RuleBasedStateMachine):
    def __init__(self, batches, folder, processes):
        super().__init__()
        self.batches, self.processes = batches, processes
        self.source, self.out = folder / "in", folder / "out"
        self.files = {}  # By path, the content.
        self.versions = {}  # By address and version, the content.
        self.had_rows = set()
        self.clock = count(1)
        self.batch, self.interrupted = None, False

    def stamp(self, path, content):
        os.utime(path, (moment := next(self.clock), moment))
        self.files[path] = self.versions[path.as_uri(), f"{path.stat().st_size}-{moment * 10**9}"] = content

    def lose(self, path):
        self.had_rows.discard(path.as_uri())
        return self.files.pop(path)

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def dispatch(self, stop=None, after=0):
        process = self.processes.Process(target=dispatch, args=(self.batches.site.settings, stop, after))
        process.start()
        process.join(60)
        exit_code = process.exitcode
        process.kill()
        assert exit_code in (0, -signal.SIGKILL)
        self.interrupted = bool(exit_code)

    def teardown(self):
        if self.interrupted:
            self.cancel_what_was_killed()

    @initialize(files=st.dictionaries(NAMES, CONTENTS, min_size=6))
    def begin(self, files):
        self.write(files)
        self.run(False, None, 0)

    def write(self, files):
        for name, content in files.items():
            (path := self.source / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(video(content) if content[1:] else picture(*content) if content else b"")
            self.stamp(path, content)

    def touch(self):
        for path, content in self.files.items():
            self.stamp(path, content)

    def move(self, old, new):
        if old != new:
            new.parent.mkdir(exist_ok=True)
            self.stamp(old.rename(new), self.lose(old))

    @rule(
        written=st.dictionaries(NAMES, CONTENTS, max_size=5),
        moves=st.lists(st.tuples(st.integers(0, 9), NAMES), max_size=3),
        deleted=st.lists(st.integers(0, 9), max_size=2),
        touch=st.booleans(),
        prune=st.booleans(),
        stop=st.sampled_from(["kill", "cancel", None]),
        after=st.integers(1, 9),
    )
    def change_and_run(self, written, moves, deleted, touch, prune, stop, after):
        self.write(written)
        for number, name in moves:
            self.move(self.pick(number), self.source / name)
        for number in deleted[: len(self.files) - 1]:
            (path := self.pick(number)).unlink()
            self.lose(path)
        if touch:
            self.touch()
        self.run(prune, stop, after)

    def run(self, prune, stop, after):
        if not self.interrupted:
            self.batch = self.batches.start(self.source, self.out, params=PARAMS, prune=prune, force=True)
        self.dispatch(stop, after)
        if (batch := self.batches.get(self.batch))["status"] == "succeeded":
            found = self.rows()
            for path, content in self.files.items():
                assert not content or [row["colour"] for row in found[path.as_uri()]] == content
            assert not batch["prune"] or set(found) <= {path.as_uri() for path in self.files}
        else:
            assert stop, (batch["status"], batch["error"])

    @precondition(lambda self: self.interrupted)
    @rule()
    def cancel_what_was_killed(self):
        Queue(self.batches.site.settings).state.run(steer(self.batch["id"], "cancel"))
        self.dispatch()

    def rows(self):
        found = defaultdict(list)
        for part in sorted(self.out.glob("results/*")):
            for row in pyarrow.parquet.read_table(part).to_pylist():
                found[row["uri"]].append(row)
        return found

    @invariant()
    def no_input_loses_its_rows_or_has_two_versions(self):
        found = self.rows()
        assert self.had_rows <= set(found)
        for uri, its_rows in found.items():
            (version,) = {row["version"] for row in its_rows}
            assert [row["colour"] for row in its_rows] == self.versions[uri, version]
        self.had_rows = set(found) & {path.as_uri() for path in self.files}


@pytest.mark.slow
def test_an_input_that_had_rows_keeps_rows_of_one_version(tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    with Site(tmp_path, **SMALL | {"part_rows": 3, "lease_seconds": 60}, allow=tmp_path).start_valkey() as site:
        batches, numbers = Batches(site.listen("api")), count()
        batches.site = site
        site.worker(batches.api, "colours")
        run_state_machine_as_test(
            lambda: Library(batches, tmp_path / str(next(numbers)), processes),
            settings=examples(8, stateful_step_count=8, phases=[Phase.generate]),  # Shrinking would take an hour.
        )
