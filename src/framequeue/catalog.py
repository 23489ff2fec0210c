"""The models that a service offers: the built-in entries, changed and added to by a user's TOML file."""

import importlib
import os
import re
import sys
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from framequeue.schema.errors import JobError, SetupError, explain

BUILT_IN = Path(__file__).with_name("catalog.toml")


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    class_path: str = Field(alias="class", pattern=r"^[\w.]+:\w+$")
    source: str | None = None
    revision: str | None = None
    device: str = "cpu"
    second_device: str | None = None  # For a model with a part that may run elsewhere.
    precision: Literal["auto", "exact", "8bit", "4bit"] = "auto"
    batch_size: int = Field(max(8, min(64, 2 * (os.cpu_count() or 1))), ge=1, le=128)
    memory_gb: float = Field(0, ge=0)
    default_for: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    home: Path  # The folder of the file that names it, where its module may lie.

    @property
    def is_plug_in(self) -> bool:
        return not self.class_path.startswith("framequeue.")

    @property
    def has_local_weights(self) -> bool:
        return Path(self.source or "").is_absolute()

    @property
    def is_vouched_for(self) -> bool:
        """Whether the user has given it a `revision`. A built-in entry's says nothing of a class put in its place."""
        return self.revision not in (None, _read(BUILT_IN).get(self.name, {}).get("revision"))

    def import_class(self) -> Any:
        if self.home != BUILT_IN.parent and str(self.home) not in sys.path:
            sys.path.append(str(self.home))
        module, _, name = self.class_path.partition(":")
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise SetupError(f"model {self.name}: cannot import {self.class_path}: {error}") from error


def load_catalog(user_file: Path | None) -> dict[str, Entry]:
    """The entries by name, the user's new ones last."""
    tables = _read(BUILT_IN)
    if user_file:
        for name, changes in _read(user_file).items():
            inherited = tables.pop(name, {})
            if "source" in changes:
                inherited.pop("revision", None)  # It names a commit of the other source.
            tables[name] = inherited | changes
    entries = {}
    for name, table in tables.items():
        try:
            entries[name] = Entry.model_validate(table)
        except ValidationError as error:
            raise SetupError(f"{user_file}: {explain(error, 'models', name)}") from error
    return entries


def find_entry(catalog: dict[str, Entry], name: str) -> Entry:
    if name not in catalog:
        raise JobError("unknown_model", f"there is no model {name!r}; there are {', '.join(catalog)}")
    return catalog[name]


def _read(file: Path) -> dict[str, dict[str, Any]]:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SetupError(f"{file}: the catalog is not UTF-8; save it as UTF-8") from error
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{file}: cannot read the catalog: {error}") from error
    models = document.pop("models", {})
    if document or not isinstance(models, dict):
        raise SetupError(f"{file}: each model goes in a [models.NAME] table; found {[*document] or 'a list'}")
    for name, table in models.items():
        if not isinstance(table, dict) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
            raise SetupError(f"{file}: {name!r} must be a [models.NAME] table, named with A-Z a-z 0-9 . _ -")
        table.update(name=name, home=file.parent)
        if isinstance(source := table.get("source"), str):
            folder = file.parent / Path(source).expanduser()
            if folder.is_dir() or source.startswith((".", "/", "~")):
                table["source"] = str(folder.resolve())
    return models
