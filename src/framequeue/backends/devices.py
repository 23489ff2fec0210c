"""From a device's name to its backend."""

from collections.abc import Callable

from framequeue.backends.base import Backend
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.settings import Settings


def open_backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    if entry.device != "cpu":
        raise SetupError(f"there is no backend for the device {entry.device!r}; this version runs on 'cpu'")
    from framequeue.backends.cpu.backend import CpuBackend

    return CpuBackend(entry, settings, report)
