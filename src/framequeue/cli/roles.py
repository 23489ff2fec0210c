"""`framequeue api`, `worker` and `dispatcher`. Each imports only its own extra."""

import logging
import signal
from contextlib import suppress

from framequeue.catalog import find_entry, load_catalog
from framequeue.local.role_processes import run_worker_on_each
from framequeue.logs import show_logs
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from framequeue.threads import on_stop_signals

log = logging.getLogger(__name__)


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
    from framequeue.sandbox.child import Child
    from framequeue.workers import MODEL_PROCESS

    show_logs(settings.log_format)
    entry = find_entry(load_catalog(settings.catalog), model)
    devices = [device or entry.device]
    if devices == ["cuda"]:
        with suppress(SetupError):  # The worker meets the same fault, and announces it to the jobs that wait.
            devices = each_device("cuda")
    if len(devices) > 1:
        run_worker_on_each(settings, model, devices)
        return
    model_process = Child(MODEL_PROCESS)  # First, so that its imports and ours take a core each.
    from framequeue.workers.worker import Worker

    worker = Worker(entry.model_copy(update={"device": devices[0]}), settings, model_process)
    on_stop_signals(lambda number: worker.stop(settings.drain_seconds if number == signal.SIGTERM else 0))
    worker.run()


def run_dispatcher(settings: Settings) -> None:
    from framequeue.dispatcher.dispatcher import Dispatcher

    show_logs(settings.log_format)
    dispatcher = Dispatcher(settings)
    on_stop_signals(lambda _: dispatcher.stop())
    dispatcher.run()
