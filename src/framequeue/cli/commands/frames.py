"""`framequeue frames`"""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from framequeue.cli.commands.options import Json


def frames(
    files: list[Path],
    out: Annotated[Path, Option(file_okay=False, help="Gets a folder for each file.")],
    count: Annotated[
        int | None, Option(min=1, help="Frames of a video, or of each segment.", show_default="10")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames a second, in place of --count.")] = None,
    start: Annotated[float, Option(min=0, help="In seconds.")] = 0,
    end: Annotated[float | None, Option(min=0, help="In seconds.")] = None,
    sampling: Literal["auto", "exact", "keyframes"] = "auto",
    segments: Annotated[Literal["shots"] | None, Option(help="Also save the frames of each shot.")] = None,
    segment_seconds: Annotated[float | None, Option(min=0.01, help="The length of a segment, at most.")] = None,
    as_json: Json = False,
) -> None:
    """Save what the models are shown, at full size."""
    from framequeue.cli.frames import save_all
    from framequeue.schema.media import FrameChoice
    from framequeue.schema.request import MAX_FPS

    if fps is not None and (count or not 0 < fps <= MAX_FPS):
        raise typer.BadParameter(f"give a rate above 0 and up to {MAX_FPS}, and no --count", param_hint="--fps")
    choice = FrameChoice(count or 10, fps, start, end, sampling, segments, segment_seconds)
    if not save_all(files, out, choice, as_json=as_json):
        raise typer.Exit(1)
