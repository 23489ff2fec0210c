"""Signs of progress, for the health check of a container that serves no port."""

import os
import time

from framequeue.schema.errors import SetupError
from framequeue.settings import Settings


class LivenessFile:
    """A file in the health folder, whose time of change says until when one loop of a role counts as working."""

    def __init__(self, settings: Settings, loop: str, lasts: float | None = None) -> None:
        self._file = settings.health_folder and settings.health_folder / loop
        self._lasts = lasts or settings.stall_seconds
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch()
            os.utime(self._file, (0, 0))

    def beat(self) -> None:
        if self._file:
            until = time.time() + self._lasts
            os.utime(self._file, (until, until))


def check_liveness(settings: Settings) -> None:
    if not settings.health_folder:
        raise SetupError("set FRAMEQUEUE_HEALTH_FOLDER, for the role and for this command")
    files = sorted(settings.health_folder.glob("*"))
    if not files:
        raise SetupError(f"no role has started with the health folder {settings.health_folder}")
    if stalled := [file.name for file in files if file.stat().st_mtime < time.time()]:
        raise SetupError(f"not making progress: {', '.join(stalled)}")
