"""The private Valkey server of `framequeue serve`."""

import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from framequeue.local.programs import conda_program
from framequeue.local.valkey_log import cut_zero_tails
from framequeue.processes import Process
from framequeue.schema.errors import SetupError
from framequeue.state.connection import answers

VERSION = "9.1.0"
FAILURE = "failure"  # A file that says why the last start failed, for `doctor`.
OPTIONS = {
    "port": "0",
    "unixsocketperm": "700",
    "appendonly": "yes",
    "appendfsync": "always",
    "save": "",
    "hz": "2",  # By default its chores wake an idle service ten times a second.
    "maxmemory-policy": "noeviction",
    "hash-max-listpack-value": "512",
}


def find_program(folder: Path, cache: Path) -> str:
    """A folder stays with the kind of server that wrote it: Redis and Valkey cannot read each other's files."""
    marker = folder / "server"
    if not marker.exists():
        only_redis = shutil.which("redis-server") and not shutil.which("valkey-server")
        marker.write_text("redis-server" if only_redis else "valkey-server")
    name = marker.read_text()
    if program := shutil.which(name):
        return program
    if name == "redis-server":
        raise SetupError(f"the jobs in {folder} were written by redis-server, which is no longer on PATH")
    return str(conda_program("valkey-server", VERSION, "valkey-server", cache))


class Valkey:
    def __init__(self, folder: Path, cache: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._cache = cache
        # Not in the data folder, whose path may be longer than the hundred bytes that a socket's can be.
        self._socket = Path(tempfile.mkdtemp(prefix="framequeue-")) / "valkey.sock"
        self.url = f"unix://{self._socket}"
        self.process: Process | None = None

    def keep_running(self) -> None:
        """Starts the server unless it is running, and returns once it has loaded its data."""
        if self.process:
            if self.process.exit_code is None:
                return
            self.process.stop()
        program = find_program(self._folder, self._cache)  # At each start, since the cache may have been deleted.
        cut_zero_tails(self._folder)
        log = self._folder / "server.log"
        options = OPTIONS | {"dir": str(self._folder), "unixsocket": str(self._socket)}
        arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
        with log.open("wb") as output:
            self.process = Process([program, *arguments], stdout=output, stderr=output)
        while self.process.exit_code is None:
            if answers(self.url):
                (self._folder / FAILURE).unlink(missing_ok=True)
                return
            time.sleep(0.01)
        message = f"{program} did not start: {log.read_text(errors='replace')[-500:].strip()}"
        with suppress(OSError):  # The cause may be a full disk.
            (self._folder / FAILURE).write_text(message)
        raise SetupError(message)

    def stop(self) -> None:
        if self.process:
            self.process.ask_to_stop()
            self.process.stop(patience=10)
        shutil.rmtree(self._socket.parent, ignore_errors=True)
