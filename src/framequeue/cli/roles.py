"""`framequeue api`, `worker` and `dispatcher`. Each imports only its own extra."""

import logging
import signal
from collections.abc import Callable

from framequeue.catalog import find_entry, load_catalog
from framequeue.cli.output import show_logs
from framequeue.settings import Settings

log = logging.getLogger(__name__)


def run_api(settings: Settings, host: str, port: int, models: list[str]) -> None:
    from framequeue.api.server import Server, address, listen
    from framequeue.api.service import Service

    show_logs()
    listener = listen(host, port, settings)
    server = Server(Service(settings, models))
    log.info("listening on %s", address(listener))
    server.run([listener])


def run_worker(settings: Settings, model: str, device: str | None) -> None:
    from framequeue.workers.worker import Worker

    show_logs()
    entry = find_entry(load_catalog(settings.catalog), model)
    worker = Worker(entry.model_copy(update={"device": device or entry.device}), settings)
    _run_until_signalled(worker.run, worker.stop)


def run_dispatcher(settings: Settings) -> None:
    from framequeue.dispatcher.dispatcher import Dispatcher

    show_logs()
    dispatcher = Dispatcher(settings)
    _run_until_signalled(dispatcher.run, dispatcher.stop)


def _run_until_signalled(run: Callable[[], None], stop: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop())
    run()
