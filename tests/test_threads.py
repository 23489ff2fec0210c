"""No role goes on with a thread missing, or hangs on a signal. Each runs with one fault put into its process."""

import resource
import signal
import sys

import psutil
import pytest

from tests.support.inputs import picture
from tests.support.servers import eventually, free_port

BREAK = """
from {module} import *
def broken(*_):
    raise RuntimeError("this part broke")
{part} = broken
"""
FULL_DISK = """
import errno, tempfile
def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")
tempfile.TemporaryFile = full
"""
FAILED_START = """
import errno, subprocess
def once(*_, real=subprocess.Popen, **options):
    if "framequeue" not in str(_[0][1:4]):
        return real(*_, **options)
    subprocess.Popen = real
    raise OSError(errno.EMFILE, "Too many open files")
subprocess.Popen = once
"""
# The second signal arrives while the first is being acted on, with an event's lock held.
SECOND_SIGNAL = """
import signal, threading
def notify_all(condition, real=threading.Condition.notify_all):
    if armed:
        armed.clear()
        signal.raise_signal(signal.SIGTERM)
    real(condition)
armed, threading.Condition.notify_all = [], notify_all
from {module} import {role}
def stop(*arguments, real={role}.stop):
    {role}.stop = real
    armed.append(True)
    real(*arguments)
{role}.stop = stop
"""


def start_with(site, fault, *arguments):
    """Gives the process, whose `log` is a file."""
    code, log = f"{fault}\nfrom framequeue.cli.main import main\nmain()", site.folder / "role.log"
    with log.open("wb") as output:
        process = site.spawn([sys.executable, "-c", code, *map(str, arguments)], stderr=output)
    process.log = log
    return process


@pytest.mark.parametrize(
    ("role", "module", "part"),
    [
        ("dispatcher", "framequeue.dispatcher.thumbnails", "Thumbnails.serve_until"),
        ("dispatcher", "framequeue.dispatcher.webhooks.sender", "Sender.run"),
        ("dispatcher", "framequeue.state.channels", "Subscriber._read"),
        ("api", "framequeue.tasks.queue", "Queue.sweep_until"),
        ("api", "framequeue.api.auth.callers", "Callers.refresh"),
        ("serve", "framequeue.state.channels", "Subscriber._write"),
        ("serve", "framequeue.local.supervisor", "Supervisor.reconcile"),
    ],
)
def test_a_role_whose_thread_dies_ends_with_the_cause(site, role, module, part):
    port = [] if role == "dispatcher" else ["--port", free_port()]
    process = start_with(site.start_valkey(), BREAK.format(module=module, part=part), role, *port)
    assert process.stop(patience=30) == 1
    assert "this part broke" in process.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "module", "role"),
    [
        (["dispatcher"], "framequeue.dispatcher.dispatcher", "Dispatcher"),
        (["worker", "--model", "echo"], "framequeue.workers.worker", "Worker"),
    ],
)
def test_a_second_signal_does_not_hang_a_role(site, arguments, module, role):
    site.start_valkey().values["health_folder"] = site.folder / "health"
    process = start_with(site, SECOND_SIGNAL.format(module=module, role=role), *arguments)
    eventually(lambda: any(x.stat().st_mtime > 1e9 for x in site.folder.glob("health/*")), alive=process)
    process.ask_to_stop(signal.SIGTERM)
    assert process.stop(patience=20) == 0


@pytest.mark.parametrize("fault", [FULL_DISK, FAILED_START], ids=["a full temporary disk", "a failed start"])
def test_thumbnails_come_from_a_capped_child_in_spite_of(site, fault):
    dispatcher = start_with(site.start_valkey(), fault, "dispatcher")
    api = site.listen("api")
    assert api.get(f"/v1/jobs/{api.submit(picture())['id']}/thumbnail").headers["content-type"] == "image/jpeg"
    (child,) = psutil.Process(dispatcher.pid).children()
    assert 0 < child.rlimit(resource.RLIMIT_DATA)[0] <= 8 * 2**30


def test_serve_outlasts_a_role_that_cannot_be_started(site):
    process = start_with(site, FAILED_START, "serve", "--port", free_port())
    eventually(lambda: "Too many open files" in process.log.read_text())
    children = psutil.Process(process.pid).children
    eventually(lambda: any("dispatcher" in child.cmdline() for child in children()), alive=process)
