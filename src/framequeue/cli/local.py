"""The `serve` of a data folder: how it holds the folder, and how clients find or start it."""

import hashlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout
from pydantic import BaseModel

from framequeue.catalog import load_catalog
from framequeue.cli.output import note
from framequeue.client import Client, Location
from framequeue.jobs.errors import JobError, SetupError
from framequeue.jobs.workers import ModelInfo
from framequeue.processes import python_command
from framequeue.settings import Settings

HANDOVER_SECONDS = 30


class Notice(BaseModel):
    """What a running `serve` leaves in its data folder."""

    url: str
    pid: int
    on_demand: bool
    setup: str
    owner_token: str = ""

    @property
    def location(self) -> Location:
        return Location(self.url, self.owner_token)


def setup_digest(settings: Settings) -> str:
    """Changes with the settings, S3's credentials, the catalog, and the plug-ins beside the catalog."""
    code = sorted(settings.catalog.parent.glob("*.py")) if settings.catalog else []
    hidden = [x.get_secret_value() for x in (settings.s3_secret_key, settings.input_s3_secret_key) if x]
    hidden += sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("AWS_"))
    setup = (settings, hidden, load_catalog(settings.catalog), [file.stat().st_mtime_ns for file in code])
    return hashlib.sha256(repr(setup).encode()).hexdigest()


def _lock(data: Path, name: str) -> FileLock:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(data / f"{name}.lock")


def running(data: Path) -> Notice | None:
    """A notice counts only while its writer holds the lock: after a kill it may name anyone's port."""
    notice = data / "serve.json"
    with suppress(FileNotFoundError):
        content = notice.read_bytes()
        try:
            with _lock(data, "serve").acquire(timeout=0):
                notice.unlink()
        except Timeout:
            return Notice.model_validate_json(content)
    return None


def publish(data: Path, notice: Notice) -> None:
    (partial := data / "serve.partial").touch(mode=0o600)  # Whoever can read its token is the owner.
    partial.write_text(notice.model_dump_json())
    partial.rename(data / "serve.json")


def withdraw(data: Path) -> None:
    (data / "serve.json").unlink(missing_ok=True)


def _dismiss(data: Path, notice: Notice) -> None:
    withdraw(data)
    with suppress(ProcessLookupError):
        os.kill(notice.pid, signal.SIGTERM)


@contextmanager
def hold(data: Path, *, on_demand: bool) -> Iterator[None]:
    """A `serve` that a person starts takes over from one that was started on demand."""
    if notice := running(data):
        if on_demand or not notice.on_demand:
            raise SetupError(f"{data} is already served at {notice.url}; stop that, or choose another --data")
        _dismiss(data, notice)
    try:
        held = _lock(data, "serve").acquire(timeout=HANDOVER_SECONDS)
    except Timeout:
        raise SetupError(f"another framequeue is starting or stopping in {data}") from None
    with held:
        withdraw(data)
        try:
            yield
        finally:
            withdraw(data)


def _find_or_start(settings: Settings) -> Location:
    data = settings.data
    with _lock(data, "start"):
        if notice := running(data):
            return notice.location
        log = data / "serve.log"
        command = python_command("framequeue", "serve", "--on-demand", "--port", "0", "--data", str(data))
        key = {"FRAMEQUEUE_KEY": settings.key.get_secret_value()} if settings.key else {}
        with log.open("wb") as output:
            server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | key,
                start_new_session=True,
            )
        while not (notice := running(data)):
            if server.poll() is not None:
                cause = "".join(log.read_text(errors="replace").splitlines()[-1:]).removeprefix("framequeue: ")
                raise SetupError(f"cannot start a local service: {cause}")
            time.sleep(0.02)
        return notice.location


def _runs_a_batch(notice: Notice, key: str | None) -> bool:
    """A command from another shell must not take away the credentials that a batch is using."""
    with suppress(JobError, SetupError):
        batches = Client(lambda: notice.location, key, local=True).batches()
        return any(batch.status == "running" for batch in batches)
    return False


def connect(settings: Settings) -> Client:
    key = settings.key.get_secret_value() if settings.key else None
    if given := settings.url:
        url = given if "://" in given else f"http://{given}"
        return Client(lambda: Location(url), key, local=urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1"))
    notice = running(settings.data)
    if notice and notice.on_demand and notice.setup != setup_digest(settings):
        if _runs_a_batch(notice, key):
            note("the local service keeps the settings and catalog that it started with while it runs a batch")
        else:
            _dismiss(settings.data, notice)  # Nobody chose to start it, so it must not outlast an edit.
    return Client(lambda: _find_or_start(settings), key, local=True)


def known_models(settings: Settings) -> list[ModelInfo]:
    """Listing the catalog is no reason to start a service."""
    if settings.url or running(settings.data):
        return connect(settings).models()
    from framequeue.tasks.routing import Router

    return Router(load_catalog(settings.catalog)).models()
