"""What the two clients' `map` methods share."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from framequeue.client.inputs import PathName, media_in
from framequeue.schema.errors import JobError

# For each job in flight, this many may have ended and wait for a slower one before them.
LOOKAHEAD = 4


class Begun(Protocol):
    def done(self) -> bool: ...


def files_of(name: PathName) -> list[Path]:
    if not (folder := Path(name).expanduser()).is_dir():
        raise JobError("input_not_found", f"{name} is not a folder; give a list, or use a batch")
    return list(media_in(folder))


def first_is_due(begun: Sequence[Begun], concurrency: int) -> bool:
    """Whether to give out the oldest item, waiting for it if need be, before beginning another."""
    return bool(begun) and (begun[0].done() or len(begun) >= concurrency * LOOKAHEAD)


@contextmanager
def progress_bar(name: str, sources: object, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives the function that counts an input. It draws in a terminal or a notebook, and never in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (shown and (console.is_terminal or console.is_jupyter))
    # What the caller prints goes above the bar, unless it is meant for a pipe or a file.
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=Console().is_terminal) as bar:
        task = bar.add_task(name, total=len(sources) if isinstance(sources, Sized) else None)
        yield lambda: bar.advance(task)
