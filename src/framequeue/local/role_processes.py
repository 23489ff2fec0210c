"""Starts roles in processes of their own."""

import logging
import os
import time

from framequeue.processes import Process, python_command
from framequeue.schema.errors import SetupError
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


def run_worker_on_each(settings: Settings, model: str, devices: list[str]) -> None:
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
