"""Damage to the append-only log in which the private Valkey keeps its data."""

import logging
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

from framequeue.schema.errors import SetupError

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**20


def zero_tails(folder: Path) -> dict[Path, int]:
    """The log's files that end in zeros, and how many each has.

    A power cut leaves them where a file had grown but its new bytes had not been synced, so nobody was told that those
    were kept. A sound file ends with a line break.
    """
    return {file: count for file in folder.glob("appendonlydir/*.incr.aof") if (count := _trailing_zeros(file))}


def _trailing_zeros(file: Path) -> int:
    size = end = file.stat().st_size
    with file.open("rb") as content:
        while end:
            start = content.seek(max(0, end - BLOCK_BYTES))
            if (end := start + len(content.read(end - start).rstrip(b"\0"))) > start:
                break
    return size - end


def cut_zero_tails(folder: Path) -> None:
    """Keeps a copy of each file first. Valkey itself drops a command or a transaction that is left unfinished."""
    for file, count in zero_tails(folder).items():
        copy = folder / f"{file.name}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        try:
            with file.open("rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.fsync(target.fileno())
        except OSError as error:
            copy.unlink(missing_ok=True)
            raise SetupError(f"{file} needs repair, and cannot be copied first: {error}") from error
        os.truncate(file, file.stat().st_size - count)
        log.warning(
            "cut %d zeros, which a power cut leaves, from the end of %s; it was copied to %s", count, file, copy
        )
