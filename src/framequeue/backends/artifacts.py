"""Folders of compiled files. One appears whole or not at all, and its manifest says what it was made from."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, ValidationError

MANIFEST = "manifest.json"


class ArtifactManifest(BaseModel):
    recipe: dict[str, Any]
    files: dict[str, str]  # Their SHA-256.


def file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def remembered_digest(file: Path, cache: Path) -> str:
    """A file's SHA-256. The file is read only if it has changed since the last time."""
    file = file.resolve()
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):
        return file.name  # The hub's cache names a large file by its SHA-256.
    stat = file.stat()
    version = repr((str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = cache / "digests" / hashlib.sha256(version.encode()).hexdigest()
    with FileLock(note.with_suffix(".lock")):  # A host's workers start together, and one reading will do.
        with suppress(FileNotFoundError):
            if re.fullmatch("[0-9a-f]{64}", digest := note.read_text()):  # A power cut may have left zeros.
                return digest
        note.write_text(digest := file_digest(file))
        return digest


def publish(scratch: Path, folder: Path) -> None:
    for file in scratch.rglob("*"):
        # After a power cut, weights that never reached the disk would read as zeros.
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    shutil.rmtree(folder, ignore_errors=True)
    scratch.rename(folder)


class Artifact:
    """What `recipe` yields. It must hold all that the files depend on, and nothing that is particular to a host."""

    def __init__(self, parent: Path, name: str, recipe: dict[str, Any]) -> None:
        text = json.dumps(recipe, sort_keys=True)
        self._name, self._recipe = name, json.loads(text)
        self.folder = parent / "-".join(
            [*name.replace("/", " ").split(), hashlib.sha256(text.encode()).hexdigest()[:16]]
        )

    def ensure(self, make: Callable[[Path], None], report: Callable[[str], None]) -> Path:
        """The folder, filled by `make` unless it is there and matches its manifest."""
        if self._fault():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            report(f"waiting for its turn to compile the {self._name}")
            with FileLock(self.folder.with_name(f"{self.folder.name}.lock")):
                if fault := self._fault():
                    report(f"compiling the {self._name}, since {fault}")
                    self._make(make)
        return self.folder

    def _fault(self) -> str | None:
        try:
            manifest = ArtifactManifest.model_validate_json((self.folder / MANIFEST).read_bytes())
        except FileNotFoundError:
            return "it has not been compiled for these weights, code, settings and SDK"
        except ValidationError:
            return f"its {MANIFEST} is damaged"
        if manifest.recipe != self._recipe:
            return f"its {MANIFEST} describes something else"
        for name, digest in manifest.files.items():
            if not (self.folder / name).is_file() or file_digest(self.folder / name) != digest:
                return f"its {name} is missing or damaged"
        return None

    def _make(self, make: Callable[[Path], None]) -> None:
        scratch = self.folder.with_name(f"{self.folder.name}.unfinished")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        make(scratch)
        files = {str(x.relative_to(scratch)): file_digest(x) for x in sorted(scratch.rglob("*")) if x.is_file()}
        (scratch / MANIFEST).write_text(ArtifactManifest(recipe=self._recipe, files=files).model_dump_json(indent=2))
        publish(scratch, self.folder)
