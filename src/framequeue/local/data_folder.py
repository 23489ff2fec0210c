"""How a `serve` holds its data folder, and tells clients where it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from framequeue.client.local import Notice, dismiss, folder_lock, running, withdraw
from framequeue.schema.errors import SetupError

HANDOVER_SECONDS = 30


def publish(data: Path, notice: Notice) -> None:
    (partial := data / "serve.partial").touch(mode=0o600)  # Whoever can read its token is the owner.
    partial.write_text(notice.model_dump_json())
    partial.rename(data / "serve.json")


@contextmanager
def lock_data_folder(data: Path, *, on_demand: bool) -> Iterator[None]:
    """A `serve` that a person starts takes over from one that was started on demand."""
    if notice := running(data):
        if on_demand or not notice.on_demand:
            raise SetupError(f"{data} is already served at {notice.url}; stop that, or choose another --data")
        dismiss(data, notice)
    try:
        held = folder_lock(data, "serve").acquire(timeout=HANDOVER_SECONDS)
    except Timeout:
        raise SetupError(f"another framequeue is starting or stopping in {data}") from None
    with held:
        withdraw(data)
        try:
            yield
        finally:
            withdraw(data)
