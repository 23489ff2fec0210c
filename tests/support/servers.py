"""Real processes for tests and benchmarks: Valkey, and framequeue's own roles. All listen on loopback only."""

import atexit
import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import httpx
import psutil
import redis

from framequeue.client.local import running
from framequeue.local.valkey import Valkey
from framequeue.processes import Process, python_command
from framequeue.settings import Settings

CATALOG = Path(__file__).with_name("catalog.toml")
CACHE = Settings().cache
# With these, boto3 finds no credentials, and a request with no endpoint of its own ends at a port that we keep closed.
(_closed := socket.socket()).bind(("127.0.0.1", 0))
atexit.register(_closed.close)
NO_AWS = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_closed.getsockname()[1]}"}
NO_AWS |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(check, seconds=60, alive=None):
    """The first true value of `check`. A server that does not answer yet counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert not alive or alive.exit_code is None, "the process has ended"
        with suppress(httpx.TransportError):
            if value := check():
                return value
        time.sleep(0.03)
    raise TimeoutError(f"{check} did not come true")


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Api(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=700, trust_env=False, **options)

    def submit(self, *inputs, task="echo", wait=0, **fields):
        """Bytes and paths go as files, strings as text, and dicts as they are."""
        parts = [(name, (None, x if isinstance(x, str) else json.dumps(x))) for name, x in fields.items()]
        for given in inputs:
            if isinstance(given, Path | bytes):
                parts.append(("file", ("upload", BytesIO(given.read_bytes() if isinstance(given, Path) else given))))
            else:
                parts.append(("inputs", (None, json.dumps({"text": given} if isinstance(given, str) else given))))
        reply = self.post("/v1/jobs", files=[("task", (None, task)), *parts], headers={"Prefer": f"wait={wait}"})
        assert reply.is_success, reply.text
        return reply.json()

    def job(self, job, wait=0):
        return self.get(f"/v1/jobs/{job['id']}", headers={"Prefer": f"wait={wait}"}).raise_for_status().json()

    def finished(self, job, wait=60):
        job = self.job(job, wait)
        if wait > 600 and not job["finished_at"]:  # One request waits ten minutes at most.
            return self.finished(job, wait - 600)
        assert job["finished_at"], job
        return job

    def run(self, *inputs, **fields):
        return self.finished(self.submit(*inputs, **fields))

    def workers(self, model):
        return next(x["workers"] for x in self.get("/v1/models").json()["models"] if x["name"] == model)


class Site:
    """One installation: a data folder, its settings, and the processes that were started on it."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.values = {"data": folder / "data", "catalog": CATALOG, "cache": CACHE} | settings
        self.valkey = None
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.ask_to_stop()
        for process in self._processes:
            process.stop(patience=20)
        if notice := running(self.settings.data):  # Started on demand by one of our commands.
            (server := psutil.Process(notice.pid)).terminate()
            eventually(lambda: gone(server))
        if self.valkey:
            self.valkey.stop()

    @property
    def settings(self):
        return Settings(**{name: str(value) for name, value in self.values.items()})

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FRAMEQUEUE_")}
        ours = {f"FRAMEQUEUE_{name.upper()}": str(value) for name, value in self.values.items()}
        path = os.pathsep.join(filter(None, [str(CATALOG.parent), os.getenv("PYTHONPATH")]))
        return NO_AWS | inherited | ours | {"PYTHONPATH": path}

    def start_valkey(self):
        self.valkey = Valkey(self.folder / "valkey", CACHE)
        self.valkey.keep_running()
        self.values["redis_url"] = self.valkey.url
        return self

    def redis(self):
        return redis.Redis.from_url(self.valkey.url, decode_responses=True)

    def spawn(self, command, **options):
        self._processes.append(Process(command, **{"env": self.environment} | options))
        return self._processes[-1]

    def start(self, *arguments):
        return self.spawn(python_command("framequeue", *map(str, arguments)))

    def listen(self, role, *arguments):
        """Starts `api` or `serve`, and gives a client whose `process` is that server."""
        port = free_port()
        api = Api(f"http://127.0.0.1:{port}")
        api.process = self.start(role, "--port", port, *arguments)
        eventually(lambda: api.get("/healthz").is_success, alive=api.process)
        return api

    def worker(self, api, model="echo", seconds=60):
        process = self.start("worker", "--model", model)

        def ready():
            return any(f"-{process.pid}-" in x["id"] and x["state"] == "ready" for x in api.workers(model))

        eventually(ready, seconds, alive=process)
        return process

    def command(self, *arguments):
        command = python_command("framequeue", *map(str, arguments))
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=280)
