"""A whole installation of real processes, each started again when it ends, as a service manager would."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from framequeue.processes import python_command
from framequeue.schema.errors import SetupError
from tests.chaos.witness import Journal
from tests.support.servers import Site, free_port

ROOT = Path(__file__).resolve().parents[2]


class Role:
    def __init__(self, rig, name, *arguments):
        self.name, self._rig, self._arguments = name, rig, arguments
        self.process = None
        self.killed = None  # The last of its processes that was ended on purpose.

    def kill(self):
        self.killed = self.process
        os.kill(self.killed.pid, 9)

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if module in " ".join(child.cmdline()) else []
        return found

    def keep_running(self):
        if self.process and self.process.exit_code is None:
            return
        if self.process and (code := self.process.stop()) is not None and self.process is not self.killed:
            self._rig.problems.append(f"{self.name} ended by itself, with code {code}")
        with (self._rig.folder / f"{self.name}.log").open("ab") as log:
            self.process = self._rig.spawn(python_command("framequeue", *self._arguments), stdout=log, stderr=log)


class Rig(Site):
    def __init__(self, folder, **settings):
        self.inputs, self.scratch, self.redis_disk = folder / "inputs", folder / "scratch", folder / "valkey"
        self.journal = Journal(folder / "journal")
        for part in (self.inputs, self.scratch, self.redis_disk, self.journal.folder):
            part.mkdir()
        ours = {"catalog": ROOT / "tests/chaos/catalog.toml", "allow": self.inputs, "allow_networks": "127.0.0.1/32"}
        ours["keyless"] = "127.0.0.1=operator"
        super().__init__(folder, **ours, **settings)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api = Role(self, "api", "api", "--port", str(port))
        self.workers = [Role(self, f"worker-{n}", "worker", "--model", "witness") for n in (1, 2)]
        self.dispatchers = [Role(self, f"dispatcher-{n}", "dispatcher") for n in (1, 2)]
        self.roles = [self.api, *self.workers, *self.dispatchers]
        self.problems = []
        self.redis_stays_down = False
        self._closing = threading.Event()
        self._manager = threading.Thread(target=self._manage, daemon=True)

    @property
    def environment(self):
        inherited = super().environment
        ours = {"TMPDIR": str(self.scratch), "WITNESS_JOURNAL": str(self.journal.folder)}
        return inherited | ours | {"PYTHONPATH": os.pathsep.join([inherited["PYTHONPATH"], str(ROOT)])}

    def use_store(self, s3, url):
        """The service reaches it at `url`, and clients with presigned uploads directly."""
        self.s3 = s3
        self.values.update(storage_url=f"s3://{s3.bucket}/store", s3_endpoint_url=url, s3_public_url=s3.url)
        self.values.update(s3_access_key=s3.access_key, s3_secret_key=s3.secret_key, s3_region="us-east-1")

    def run_roles(self):
        if not self.valkey:
            self.start_valkey()
        for role in self.roles:
            role.keep_running()
        self._manager.start()

    def _manage(self):
        while not self._closing.wait(0.2):
            with suppress(SetupError):  # Its disk may be full.
                if not self.redis_stays_down:
                    self.valkey.keep_running()
            for role in self.roles:
                role.keep_running()

    def __exit__(self, *_):
        self._closing.set()
        if self._manager.is_alive():
            self._manager.join()
        super().__exit__(*sys.exc_info())
