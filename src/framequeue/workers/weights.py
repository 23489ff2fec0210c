"""Which weights a worker has, in a form that compares across hosts."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from framequeue.catalog import Entry
from framequeue.models.weights import WANTED_FILES

WEIGHT_FILES = ("*.safetensors", "*.pth")


def weights_digest(entry: Entry, cache: Path) -> str:
    """By content where there are files, so that a copy of a hub checkpoint is the same weights. Call it once loaded."""
    contents = sorted(_file_digest(file, cache) for file in _files(entry))
    return hashlib.sha256(repr(contents or (entry.source, entry.revision)).encode()).hexdigest()[:16]


def _files(entry: Entry) -> list[Path]:
    if not entry.source:
        return []
    if not (source := Path(entry.source)).is_absolute():
        from huggingface_hub import snapshot_download

        try:
            source = Path(
                snapshot_download(
                    entry.source, revision=entry.revision, allow_patterns=WANTED_FILES, local_files_only=True
                )
            )
        except (OSError, ValueError):  # A plug-in's `source` may mean anything.
            return []
    if source.is_file():
        return [source]
    found = [file for pattern in WEIGHT_FILES for file in source.rglob(pattern)] or source.glob("*")
    return [file for file in found if file.is_file() and not file.name.startswith(".")]


def _file_digest(file: Path, cache: Path) -> str:
    file = file.resolve()
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):
        return file.name  # The hub's cache names a large file by its SHA-256.
    stat = file.stat()
    version = repr((str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = cache / "digests" / hashlib.sha256(version.encode()).hexdigest()
    with FileLock(note.with_suffix(".lock")):  # A host's workers start together, and one reading will do.
        with suppress(FileNotFoundError):
            if digest := note.read_text():
                return digest
        with file.open("rb") as content:
            note.write_text(digest := hashlib.file_digest(content, "sha256").hexdigest())
        return digest
