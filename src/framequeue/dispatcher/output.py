"""Writes a batch's output, in an order that leaves no double row wherever it is cut off."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedReader
from typing import Any

import orjson
import pyarrow as pa

from framequeue.dispatcher.context import Context
from framequeue.dispatcher.inventory import Inventory
from framequeue.dispatcher.window import Ended, forget
from framequeue.jobs.batch import BatchStatus
from framequeue.models import Params
from framequeue.store.blobs import Changed
from framequeue.store.outputs import parts
from framequeue.store.outputs.hold import Hold
from framequeue.store.outputs.manifest import ERRORS, REPORT, Manifest, Part, check_output, read_manifest
from framequeue.store.outputs.parts import Row
from framequeue.store.places import ABSENT, Place, open_place

PART_BYTES = 32 * 2**20  # Of results as JSON, which stay in Redis until their part is written.
# The first rows show soon, and a night does not make thousands of small files.
SOONEST_SECONDS, LATEST_SECONDS = 10, 600
READERS = 4
HOLD_PER_LEASE = 1.2


def load_rows(place: Place, manifest: Manifest, inventory: Inventory, batch: str) -> dict[str, pa.Schema]:
    """Believes the parts over the manifest, which may be a step behind. Gives each part's schema."""
    manifest.add_part(0)
    schemas = {}
    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(manifest.parts), READERS):
            some = manifest.parts[start : start + READERS]
            read = pool.map(lambda part: parts.read_part(place, part.name, ["uri", "version"]), some)
            for part, contents in zip(some, read, strict=True):
                if contents:
                    part.rows, schemas[part.name] = len(contents.rows), contents.schema
                    versions = {row["uri"]: row["version"] for row in contents.rows}
                    inventory.note_rows(part.name, versions, ours=part.batch == batch)
    if manifest.parts[-1].name not in schemas:
        # The name is kept: a dispatcher that has been frozen may yet write it, and only one of us can.
        manifest.next_part = manifest.parts[-1].name
    manifest.parts = [part for part in manifest.parts if part.name in schemas]
    return schemas


class Output:
    def __init__(self, context: Context, inventory: Inventory, params: Params) -> None:
        self._context = context
        self._inventory = inventory
        self._params = params
        self._plan = plan = context.record.plan
        self.place = open_place(context.queue.sources, plan.request.out, owner=plan.owner)
        self._rows: list[Row] = []
        self._items: list[str] = []
        self._bytes = 0
        self._errors_saved: int | None = None
        self._opened_at = self._saved_at = time.monotonic()
        lasts = HOLD_PER_LEASE * context.settings.lease_seconds
        self._hold = Hold(self.place, context.lease.id, lasts, context.queue.batches.knows)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._hold.release()

    def _open(self) -> None:
        place, request, id = self.place, self._plan.request, self._context.lease.id
        manifest, self._version = read_manifest(place)
        overwrite = request.overwrite and not self._context.record.opened and not (manifest and manifest.batch == id)
        check_output(place, manifest, self._plan.recipe, request.params, overwrite=overwrite)
        place.tidy()
        if manifest and overwrite:
            for name in (*(part.name for part in manifest.parts), manifest.next_part, ERRORS, REPORT):
                place.delete(name)
        if overwrite or not manifest:
            manifest = Manifest.new(self._plan.recipe, request.source, id)
        self._schemas = load_rows(place, manifest, self._inventory, id)
        self._schema = parts.BASE
        for schema in self._schemas.values():
            self._schema = parts.merged(self._schema, schema)
        if errors := place.open(ERRORS):
            with errors.file, suppress(ValueError, KeyError, TypeError):  # They are only a hint to the breaker.
                lines: Any = BufferedReader(errors.file)
                self._inventory.note_old_failures(orjson.loads(line)["uri"] for line in lines)
        self.manifest = manifest.model_copy(update={"batch": id, "source": request.source})
        self.save_manifest("running")  # From here on, an earlier dispatcher's attempt to save it fails.
        self._context.lease.mark_opened()

    def add(self, ended: Ended) -> None:
        """An input's rows all go in one part, so that it has all of them or none."""
        self._items.append(ended.item)
        if not ended.error:
            self._rows += self._rows_of(ended)
            self._bytes += len(ended.outcome)
        if self._bytes >= PART_BYTES or max(len(self._rows), len(self._items)) >= self._context.settings.part_rows:
            self.save()

    def _rows_of(self, ended: Ended) -> list[Row]:
        outcome = orjson.loads(ended.outcome)
        result, duration = outcome["result"], outcome["media"][0].get("duration")
        base = {"uri": ended.input.uri, "version": ended.input.version, "model": self._plan.recipe.model}
        if duration is None:
            return [base | {"start": None, "end": None} | parts.result_columns(result)]
        if self._params.segment_seconds:
            return [
                base | {"start": x.pop("start"), "end": x.pop("end")} | parts.result_columns(x)
                for x in result["segments"]
            ]
        span = {"start": float(self._params.start), "end": min(self._params.end or duration, duration)}
        return [base | span | parts.result_columns(result)]

    def save_if_due(self) -> None:
        self._hold.check()
        now = time.monotonic()
        if self._items and now - self._saved_at > min(
            LATEST_SECONDS, max(SOONEST_SECONDS, (now - self._opened_at) / 4)
        ):
            self.save()

    def save(self, *, final: bool = False) -> None:
        """Old errors and stale rows go before the rows that replace them come."""
        began = time.monotonic()
        self._hold.check()
        self._context.lease.check()
        self._save_errors(final)
        if self._plan.recipe.format == "parquet":
            self._schema = parts.widened(self._schema, self._rows)
        self.manifest.parts = [part for part in self.manifest.parts if self._refresh(part)]
        if self._rows:
            self._write(self.manifest.next_part, self._rows, ABSENT)
            self.manifest.add_part(len(self._rows))
        self.save_manifest("running")
        forget(self._context, self._items)
        self._rows, self._items, self._bytes = [], [], 0
        self._saved_at = time.monotonic()
        self._context.pace.spent("write", self._saved_at - began)

    def save_manifest(self, status: BatchStatus) -> None:
        self.manifest = self.manifest.model_copy(update=dict(self._inventory.tally) | {"status": status})
        self._version = self.manifest.save(self.place, self._version)

    def _save_errors(self, final: bool) -> None:
        """The file is written whole, so along the way only when it has grown by a tenth."""
        count, saved = self._inventory.tally.counts.failed, self._errors_saved
        if saved is None or count > (saved if final else 1.1 * saved):
            with tempfile.TemporaryFile() as file:
                file.writelines(orjson.dumps(row) + b"\n" for row in self._inventory.failures())
                file.seek(0)
                self.place.write(ERRORS, file)
            self._errors_saved = count

    def _refresh(self, part: Part) -> bool:
        """Drops a part's stale rows, and gives it the columns of the others. Whether any row is left."""
        stale = self._inventory.take_stale(part.name)
        if not stale and self._schemas[part.name] == self._schema:
            return True
        if (contents := parts.read_part(self.place, part.name)) is None:
            raise Changed.of(self.place.url + part.name)
        rows = [row for row in contents.rows if row["uri"] not in stale]
        if rows:
            self._write(part.name, rows, contents.version)
        else:
            self.place.delete(part.name)
        part.rows = len(rows)
        return bool(rows)

    def _write(self, name: str, rows: list[Row], replacing: str) -> None:
        self.place.write(name, parts.encode(name, rows, self._schema), replacing)
        self._schemas[name] = self._schema
