"""Small pictures for the report. They are made in a child process, since a decoder can crash or hang."""

import base64
import pickle
import subprocess
import sys

from framequeue.dispatcher.previews import preview
from framequeue.jobs.errors import JobError
from framequeue.processes import python_command
from framequeue.settings import Settings
from framequeue.store.sources import Sources, open_blobs

SIZE = (240, 180)
PATIENCE_SECONDS = 20

Wanted = tuple[str, float | None, float | None]  # An address (or ""), and the part of its video.


def thumbnails(settings: Settings, wanted: list[Wanted]) -> list[str]:
    """Base64 JPEGs, with "" for any that could not be made in time."""
    try:
        order = pickle.dumps((settings, wanted))
        made = subprocess.run(python_command(__name__), input=order, stdout=subprocess.PIPE, timeout=PATIENCE_SECONDS)
        printed = made.stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    return (printed.decode().splitlines() + [""] * len(wanted))[: len(wanted)]


def _thumbnail(sources: Sources, url: str, start: float | None, end: float | None) -> str:
    try:
        return base64.b64encode(preview(sources, url, SIZE, start or 0, end, keyframes=True)).decode()
    except JobError:
        return ""


def _main() -> None:
    settings, wanted = pickle.load(sys.stdin.buffer)
    sources = Sources(settings, open_blobs(settings))
    for one in wanted:
        print(_thumbnail(sources, *one) if one[0] else "", flush=True)


if __name__ == "__main__":
    _main()
