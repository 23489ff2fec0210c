"""`framequeue api`, `worker` and `dispatcher`. Each imports only its own extra."""

import logging
import os
import signal
import time
from contextlib import suppress

from framequeue.catalog import find_entry, load_catalog
from framequeue.jobs.errors import SetupError
from framequeue.logs import show_logs
from framequeue.processes import Process, python_command
from framequeue.settings import Settings
from framequeue.threads import on_stop_signals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


def start_role(settings: Settings, *role: str) -> Process:
    """In a process of its own, with the settings that did not come from the environment."""
    folders = [f"--allow={folder}" for folder in settings.allow if folder.is_dir()]
    variables = {
        "FRAMEQUEUE_REDIS_URL": settings.redis_url,
        "FRAMEQUEUE_ALLOW_NETWORKS": ",".join(map(str, settings.allow_networks)),
        "FRAMEQUEUE_DRAIN_SECONDS": str(settings.drain_seconds),
    }
    command = python_command("framequeue", *role, f"--data={settings.data}", *folders)
    return Process(command, env=os.environ | variables)


def run_api(settings: Settings, host: str, port: int, models: list[str]) -> None:
    from framequeue.api.server import Server, address, listen
    from framequeue.api.service import Service

    show_logs(settings.log_format)
    listener = listen(host, port)
    server = Server(Service(settings, models))
    log.info("listening on %s", address(listener))
    server.run([listener])


def run_worker(settings: Settings, model: str, device: str | None) -> None:
    from framequeue.backends.devices import each_device
    from framequeue.workers.child import MODEL_PROCESS, Child

    show_logs(settings.log_format)
    entry = find_entry(load_catalog(settings.catalog), model)
    devices = [device or entry.device]
    if devices == ["cuda"]:
        with suppress(SetupError):  # The worker meets the same fault, and announces it to the jobs that wait.
            devices = each_device("cuda")
    if len(devices) > 1:
        _run_workers(settings, model, devices)
        return
    model_process = Child(MODEL_PROCESS)  # First, so that its imports and ours take a core each.
    from framequeue.workers.worker import Worker

    worker = Worker(entry.model_copy(update={"device": devices[0]}), settings, model_process)
    on_stop_signals(lambda number: worker.stop(settings.drain_seconds if number == signal.SIGTERM else 0))
    worker.run()


def _run_workers(settings: Settings, model: str, devices: list[str]) -> None:
    """One that is killed starts again. One that gives up stays away, and leaves the sound devices working."""

    def start(device: str) -> Process:
        return start_role(settings, "worker", f"--model={model}", f"--device={device}")

    signals: list[int] = []
    on_stop_signals(signals.append)
    workers, failed, passed_on = {device: start(device) for device in devices}, [], 0
    while workers:
        time.sleep(POLL_SECONDS)
        for number in signals[passed_on:]:
            passed_on += 1
            for worker in workers.values():
                worker.ask_to_stop(number)
        for device in [device for device, worker in workers.items() if worker.exit_code is not None]:
            code = workers.pop(device).stop()
            if signals:
                continue
            log.warning("the worker on %s ended with code %d", device, code)
            if code < 0:
                workers[device] = start(device)
            elif code > 0:
                failed.append(device)
    if failed:
        raise SetupError(f"the workers of {model} on {', '.join(failed)} failed")


def run_dispatcher(settings: Settings) -> None:
    from framequeue.dispatcher.dispatcher import Dispatcher

    show_logs(settings.log_format)
    dispatcher = Dispatcher(settings)
    on_stop_signals(lambda _: dispatcher.stop())
    dispatcher.run()
