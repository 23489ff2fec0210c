"""`framequeue frames`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from framequeue.cli.commands.options import Json
from framequeue.schema.media import Sampling


def frames(
    files: list[Path],
    out: Annotated[Path, Option(file_okay=False, help="Gets a folder for each file.")],
    count: Annotated[int, Option(min=1, help="Frames of a video.")] = 10,
    start: Annotated[float, Option(min=0, help="In seconds.")] = 0,
    end: Annotated[float | None, Option(min=0, help="In seconds.")] = None,
    sampling: Sampling = "auto",
    as_json: Json = False,
) -> None:
    """Save what the models are shown, at full size."""
    from framequeue.cli.frames import save_all

    if not save_all(files, out, count, start, end, sampling=sampling, as_json=as_json):
        raise typer.Exit(1)
