"""The progress bar of `Client.map`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(name: str, total: int | None, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives the function that counts an input. It draws in a terminal or a notebook, and never in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (shown and (console.is_terminal or console.is_jupyter))
    # What the caller prints goes above the bar, unless it is meant for a pipe or a file.
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=Console().is_terminal) as bar:
        task = bar.add_task(name, total=total)
        yield lambda: bar.advance(task)
