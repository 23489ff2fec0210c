"""manifest.json: how an output's rows were made, which files hold them, and what became of the source."""

import re
import secrets
from datetime import UTC, datetime
from io import BytesIO

import orjson
from pydantic import BaseModel, Field, JsonValue, ValidationError

from framequeue.outputs.hold import HOLD
from framequeue.schema.batch import BatchStatus, Tally
from framequeue.schema.errors import JobError, explain
from framequeue.schema.recipe import Recipe
from framequeue.storage.driver import ABSENT, Driver
from framequeue.storage.folder import PARTIAL

FORMAT_VERSION = 1
MANIFEST, ERRORS, REPORT, RESULTS = "manifest.json", "errors.jsonl", "report.html", "results/"
# Parts are deleted by these names, so a manifest must not be able to name any other file.
PART_NAME = r"^results/part-[0-9a-f]{8}-\d+\.(parquet|jsonl)$"
# All that a batch writes.
OWN_FILE = re.compile(
    "|".join([PART_NAME, f"{re.escape(PARTIAL)}.*", *map(re.escape, (MANIFEST, ERRORS, REPORT, HOLD))])
)


class Part(BaseModel):
    name: str = Field(pattern=PART_NAME)
    rows: int
    batch: str  # The one that wrote it.


class Manifest(Tally):
    format_version: int = FORMAT_VERSION
    settings: Recipe
    source: str
    batch: str
    status: BatchStatus = "running"
    updated_at: datetime | None = None
    vector_length: int | None = None  # Of an `embed` batch's.
    parts: list[Part] = Field(default_factory=list)
    # Named before it is written, so that a crash leaves no file that the manifest does not know.
    next_part: str = Field(pattern=PART_NAME)

    @classmethod
    def new(cls, settings: Recipe, source: str, batch: str) -> "Manifest":
        first = f"{RESULTS}part-{secrets.token_hex(4)}-000000.{settings.format}"
        return cls(settings=settings, source=source, batch=batch, next_part=first)

    def add_part(self, rows: int) -> None:
        self.parts.append(Part(name=self.next_part, rows=rows, batch=self.batch))
        stem, number = self.next_part.rpartition(".")[0].rsplit("-", 1)
        self.next_part = f"{stem}-{int(number) + 1:06}.{self.settings.format}"

    def save(self, location: Driver, replacing: str) -> str:
        self.updated_at = datetime.now(UTC)
        return location.write(MANIFEST, BytesIO(self.model_dump_json(indent=1).encode()), replacing)


def read_manifest(location: Driver) -> tuple[Manifest | None, str]:
    """Returns the manifest, or None if there is none, and the file's version."""
    if (opened := location.open(MANIFEST)) is None:
        return None, ABSENT
    try:
        with opened.file:
            document = orjson.loads(opened.file.read())
        if document["format_version"] > FORMAT_VERSION:
            message = (
                f"{location.url} has format {document['format_version']}, and this framequeue reads {FORMAT_VERSION}"
            )
            raise JobError("newer_format", f"{message}; upgrade it")
        return Manifest.model_validate(document), opened.version
    except (ValueError, TypeError, KeyError) as error:
        cause = f" ({explain(error)})" if isinstance(error, ValidationError) else ""
        message = f"{location.url}{MANIFEST} is damaged or not framequeue's{cause}; choose another output"
        raise JobError("output_differs", message) from error


def check_output(
    location: Driver, manifest: Manifest | None, recipe: Recipe, given_params: dict[str, JsonValue], *, overwrite: bool
) -> None:
    """Refuses an output in which a batch would mix unlike rows, or replace files that are not its own."""
    if manifest is None:
        names = (found.name for found in location.walk(RESULTS) if found.name.endswith((".parquet", ".jsonl")))
        if foreign := next(names, None) or next((name for name in (ERRORS, REPORT) if _exists(location, name)), None):
            message = f"{location.url} has {foreign} and no {MANIFEST}; remove that file, or choose another output"
            raise JobError("output_differs", message)
    elif not overwrite:
        advice = ". Choose another output, or use --overwrite"
        if refusal := manifest.settings.refusal(location.url, recipe, given_params, advice):
            raise refusal


def _exists(location: Driver, name: str) -> bool:
    if opened := location.open(name):
        opened.file.close()
    return opened is not None
