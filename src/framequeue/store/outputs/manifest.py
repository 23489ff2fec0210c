"""manifest.json: how an output's rows were made, which files hold them, and what became of the source."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from io import BytesIO

import orjson
from pydantic import BaseModel, Field, JsonValue, ValidationError

from framequeue.jobs.batch import BatchStatus, Format, Tally
from framequeue.jobs.errors import JobError, explain
from framequeue.store.outputs.hold import HOLD
from framequeue.store.places import ABSENT, Place
from framequeue.store.places.folder import PARTIAL

FORMAT_VERSION = 1
MANIFEST, ERRORS, REPORT, RESULTS = "manifest.json", "errors.jsonl", "report.html", "results/"
# Parts are deleted by these names, so a manifest must not be able to name any other file.
PART_NAME = r"^results/part-[0-9a-f]{8}-\d+\.(parquet|jsonl)$"
# All that a batch writes.
OWN_FILE = re.compile(
    "|".join([PART_NAME, f"{re.escape(PARTIAL)}.*", *map(re.escape, (MANIFEST, ERRORS, REPORT, HOLD))])
)


class Recipe(BaseModel):
    """Rows that differ in any of this do not belong together."""

    task: str
    model: str
    weights: str | None
    revision: str | None
    precision: str
    options: str | None  # A digest of the catalog's, which may hold a plug-in's secrets.
    params: dict[str, JsonValue]  # With the defaults filled in.
    format: Format
    # The model's `class`, and digests of its `code` and `weight files`, unless its revision vouches for them.
    # 0.4.0 noted none. None is what only the workers can see, until one has shown it.
    fingerprint: dict[str, str | None] = {}

    @property
    def voucher(self) -> str:
        """A revision by which a user says that an edited model is still the one that made these rows."""
        return "as-" + hashlib.sha256(repr(sorted(self.fingerprint.items())).encode()).hexdigest()[:12]

    def differences(self, wanted: "Recipe", given_params: dict[str, JsonValue]) -> list[str]:
        """A parameter that this recipe is too old to know counts only if the user has set it."""
        old, new = (x.model_dump(mode="json", exclude={"params", "fingerprint"}) for x in (self, wanted))
        if wanted.revision == self.voucher:
            del old["revision"]
        for name, mark in self.fingerprint.items():
            if mark and wanted.fingerprint.get(name):
                old[name], new[name] = mark, wanted.fingerprint[name]
        for name in sorted(self.params.keys() | given_params.keys()):
            old[f"params.{name}"], new[f"params.{name}"] = self.params.get(name), wanted.params.get(name)
        return [f"{name} {old[name]!r:.200}, not {new[name]!r:.200}" for name in old if old[name] != new[name]]

    def continued_by(self, later: "Recipe") -> "Recipe":
        """With what a recipe that does not differ from this one adds to it."""
        fingerprint = {name: mark or self.fingerprint.get(name) for name, mark in later.fingerprint.items()}
        return self.model_copy(update={"revision": later.revision, "fingerprint": fingerprint})

    def admit(self, marks: dict[str, str | None]) -> str | None:
        """Notes what a worker shows of the fingerprint. Gives the name of a mark that differs, if any does."""
        for name, mark in marks.items():
            if mark and name in self.fingerprint:
                if self.fingerprint[name] not in (None, mark):
                    return name
                self.fingerprint[name] = mark
        return None

    def refusal(self, url: str, wanted: "Recipe", given_params: dict[str, JsonValue], advice: str) -> JobError | None:
        if not (differences := self.differences(wanted, given_params)):
            return None
        if not self.differences(wanted.model_copy(update={"fingerprint": {}}), given_params):
            advice += f'. If its answers are the same, give {self.model} revision = "{self.voucher}" in the catalog'
        return JobError("output_differs", f"{url} was made with {'; '.join(differences)}{advice}")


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

    def save(self, place: Place, replacing: str) -> str:
        self.updated_at = datetime.now(UTC)
        return place.write(MANIFEST, BytesIO(self.model_dump_json(indent=1).encode()), replacing)


def read_manifest(place: Place) -> tuple[Manifest | None, str]:
    """Also gives the file's version."""
    if (opened := place.open(MANIFEST)) is None:
        return None, ABSENT
    try:
        with opened.file:
            document = orjson.loads(opened.file.read())
        if document["format_version"] > FORMAT_VERSION:
            message = f"{place.url} has format {document['format_version']}, and this framequeue reads {FORMAT_VERSION}"
            raise JobError("newer_format", f"{message}; upgrade it")
        return Manifest.model_validate(document), opened.version
    except (ValueError, TypeError, KeyError) as error:
        cause = f" ({explain(error)})" if isinstance(error, ValidationError) else ""
        message = f"{place.url}{MANIFEST} is damaged or not framequeue's{cause}; choose another output"
        raise JobError("output_differs", message) from error


def check_output(
    place: Place, manifest: Manifest | None, recipe: Recipe, given_params: dict[str, JsonValue], *, overwrite: bool
) -> None:
    """Refuses an output in which a batch would mix unlike rows, or replace files that are not its own."""
    if manifest is None:
        names = (found.name for found in place.walk(RESULTS) if found.name.endswith((".parquet", ".jsonl")))
        if foreign := next(names, None) or next((name for name in (ERRORS, REPORT) if _exists(place, name)), None):
            message = f"{place.url} has {foreign} and no {MANIFEST}; remove that file, or choose another output"
            raise JobError("output_differs", message)
    elif not overwrite:
        advice = ". Choose another output, or use --overwrite"
        if refusal := manifest.settings.refusal(place.url, recipe, given_params, advice):
            raise refusal


def _exists(place: Place, name: str) -> bool:
    if opened := place.open(name):
        opened.file.close()
    return opened is not None
