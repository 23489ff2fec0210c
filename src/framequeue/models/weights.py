"""Finds a catalog entry's checkpoint, in a folder or on the Hugging Face hub."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from framequeue.backends.artifacts import remembered_digest
from framequeue.backends.base import Array
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError

# No pickles and no code.
WANTED_FILES = ["*.json", "*.safetensors", "*.jinja"]


def checkpoint_folder(entry: Entry, report: Callable[[str], None], files: list[str] = WANTED_FILES) -> Path:
    if not entry.source:
        raise SetupError(f"model {entry.name} needs a `source`: a hub name or a folder")
    if (folder := Path(entry.source)).is_absolute():
        if not folder.is_dir():
            raise SetupError(f"model {entry.name}: there is no folder {folder}")
        return folder

    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False, mininterval=1)
            super().__init__(*arguments, **options)

        def display(self, *_: Any, **__: Any) -> bool:
            if self.unit == "B" and self.total and self.total > 1e6:
                report(f"downloading {entry.source}: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")
            return True

    report(f"looking for {entry.source}")
    try:
        return Path(snapshot_download(entry.source, revision=entry.revision, allow_patterns=files, tqdm_class=Progress))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot download {entry.source}: {error}") from error


def other_folder(entry: Entry, source: str, files: list[str], report: Callable[[str], None]) -> Path:
    """Of a further checkpoint that an entry names: a folder, from its catalog file, or `HUB/NAME[@REVISION]`."""
    if (folder := entry.home / Path(source).expanduser()).is_dir() or source.startswith((".", "/", "~")):
        source, revision = str(folder.resolve()), ""
    else:
        source, _, revision = source.partition("@")
    return checkpoint_folder(entry.model_copy(update={"source": source, "revision": revision or None}), report, files)


def checkpoint_key(folder: Path, cache: Path) -> str:
    """Changes when the content of any of the checkpoint's files does. A copy has the same key."""
    files = sorted(file for pattern in (*WANTED_FILES, "*.pth", "*.bin") for file in folder.glob(pattern))
    return repr([(file.name, remembered_digest(file, cache)) for file in files])


def read_weight(folder: Path, name: str) -> Array:
    """One weight in fp32, without torch."""
    from safetensors import safe_open

    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            if name in tensors.keys():  # noqa: SIM118  (not a mapping)
                if tensors.get_slice(name).get_dtype() == "BF16":
                    import ml_dtypes  # noqa: F401  (teaches NumPy that type, and takes most of a second)
                return np.asarray(tensors.get_tensor(name), np.float32)
    raise SetupError(f"the checkpoint in {folder} lacks the weight {name} in its .safetensors files")
