"""What a model is made of, as digests that compare across hosts."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from framequeue.backends.artifacts import remembered_digest
from framequeue.catalog import Entry
from framequeue.models.weights import WANTED_FILES

WEIGHT_FILES = ("*.safetensors", "*.pth")
PLUG_IN_WEIGHT_FILES = ("*.bin", "*.pt", "*.ckpt", "*.onnx", "*.gguf", "*.np[yz]", "*.h5", "*.pkl")
PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def weights_digest(entry: Entry, cache: Path) -> str:
    """By content where there are files, so that a copy of a hub checkpoint is the same weights. Call it once loaded."""
    contents = sorted(remembered_digest(file, cache) for file in _weight_files(entry))
    return _digest(contents or (entry.source, entry.revision))


def local_weights_digest(entry: Entry, cache: Path) -> str | None:
    """None for weights on the hub, or that only the workers can see."""
    with suppress(OSError):
        if entry.has_local_weights and _weight_files(entry):
            return weights_digest(entry, cache)
    return None


def _weight_files(entry: Entry) -> list[Path]:
    if not entry.source:
        return []
    source = Path(entry.source)
    if not entry.has_local_weights:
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
    patterns = WEIGHT_FILES + (PLUG_IN_WEIGHT_FILES if entry.is_plug_in and entry.has_local_weights else ())
    found = [file for pattern in patterns for file in source.rglob(pattern)] or source.glob("*")
    return [file for file in found if file.is_file() and not file.name.startswith(".")]


def code_digest(entry: Entry) -> str | None:
    """Of a plug-in's module and of what it imports from beside it, as they are on disk. None for our own models."""
    if not entry.is_plug_in:
        return None
    entry.import_class()
    name = entry.class_path.partition(":")[0]
    if not (start := Path(getattr(sys.modules[name], "__file__", None) or "")).is_file():
        return None
    root = start.parents[name.count(".") + (start.name == "__init__.py")]
    # What lies beside an installed plug-in is other people's libraries.
    own = root / name.partition(".")[0] if root.name in PACKAGE_FOLDERS else root
    contents: dict[Path, bytes] = {}
    unread = [start]
    while unread:
        if (file := unread.pop()) not in contents:
            contents[file] = file.read_bytes().replace(b"\r\n", b"\n")
            for path in _imported(contents[file], file, root):
                if path.is_relative_to(own) and not path.is_relative_to(root / "framequeue"):
                    unread += [x for x in (path / "__init__.py", path.with_suffix(".py")) if x.is_file()]
    return _digest((entry.class_path, sorted(contents.values())))


def _imported(code: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Where each module that the code names would be, with no ending. Imports inside functions count too."""
    with suppress(SyntaxError, ValueError, IndexError):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                for alias in node.names:
                    path = file.parents[level - 1] if level else root
                    for step in filter(None, f"{module}.{alias.name}".split(".")):
                        yield (path := path / step)
