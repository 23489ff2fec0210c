"""How a client finds the `serve` of a data folder, or starts one."""

import hashlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from framequeue.catalog import load_catalog
from framequeue.client.connection import Connection, Location, given_location
from framequeue.processes import python_command
from framequeue.schema.errors import JobError, SetupError
from framequeue.settings import Settings

log = logging.getLogger(__name__)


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


def folder_lock(data: Path, name: str) -> FileLock:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(data / f"{name}.lock")


def running(data: Path) -> Notice | None:
    """A notice counts only while its writer holds the lock: after a kill it may name anyone's port."""
    notice = data / "serve.json"
    with suppress(FileNotFoundError):
        content = notice.read_bytes()
        try:
            with folder_lock(data, "serve").acquire(timeout=0):
                notice.unlink()
        except Timeout:
            return Notice.model_validate_json(content)
    return None


def withdraw(data: Path) -> None:
    (data / "serve.json").unlink(missing_ok=True)


def dismiss(data: Path, notice: Notice) -> None:
    withdraw(data)
    with suppress(ProcessLookupError):
        os.kill(notice.pid, signal.SIGTERM)


def dismiss_outdated(settings: Settings) -> None:
    """Nobody chose to start a service that came on demand, so it must not outlast an edit."""
    notice = running(settings.data)
    if not notice or not notice.on_demand or notice.setup == setup_digest(settings):
        return
    if _runs_a_batch(notice, settings):
        log.warning("the local service keeps the settings and catalog that it started with while it runs a batch")
    else:
        dismiss(settings.data, notice)


def _runs_a_batch(notice: Notice, settings: Settings) -> bool:
    """A command from another shell must not take away the credentials that a batch is using."""
    with suppress(JobError, SetupError), closing(Connection(lambda: notice.location, settings.key)) as service:
        return any(x["status"] == "running" for x in service.request("GET", "/v1/batches").json()["batches"])
    return False


def find_or_start(settings: Settings) -> Location:
    data = settings.data
    with folder_lock(data, "start"):
        if notice := running(data):
            return notice.location
        written = data / "serve.log"
        command = python_command("framequeue", "serve", "--on-demand", "--port", "0", "--data", str(data))
        key = {"FRAMEQUEUE_KEY": settings.key.get_secret_value()} if settings.key else {}
        with written.open("wb") as output:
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
                cause = "".join(written.read_text(errors="replace").splitlines()[-1:]).removeprefix("framequeue: ")
                raise SetupError(f"cannot start a local service: {cause}; or name a running one in FRAMEQUEUE_URL")
            time.sleep(0.02)
        return notice.location


def locator(settings: Settings) -> Callable[[], Location]:
    """Gives the service that the settings name, or else the local one, which it starts if need be."""
    dismiss_once = cache(lambda: dismiss_outdated(settings))

    def locate() -> Location:
        if settings.url:
            return given_location(settings.url)
        dismiss_once()
        return find_or_start(settings)

    return locate
