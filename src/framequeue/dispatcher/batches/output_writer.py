"""Writes a batch's output, in an order that neither loses nor doubles a row wherever it is cut off."""

import tempfile
import time
from collections import Counter
from contextlib import suppress
from io import BufferedReader
from typing import Any

import orjson

from framequeue.dispatcher.batches.context import Context
from framequeue.dispatcher.batches.inventory import Inventory, Refusal
from framequeue.dispatcher.batches.job_window import EndedInput, forget
from framequeue.dispatcher.batches.part_writer import PartWriter
from framequeue.dispatcher.batches.reuse import Reuse
from framequeue.models import Params
from framequeue.outputs import parts
from framequeue.outputs.hold import Hold
from framequeue.outputs.manifest import ERRORS, REPORT, Manifest, check_output, read_manifest
from framequeue.outputs.parts import BATCH, DIGEST, EMBEDDING, Row
from framequeue.schema.addresses import without_secrets
from framequeue.schema.batch import BatchStatus
from framequeue.schema.errors import JobError

PART_BYTES = 32 * 2**20  # Of results as JSON, which stay in Redis until their part is written.
REUSED_ROW_BYTES = 4096  # A guess, which bounds how many are in memory at once.
# The first rows show soon, and a night does not make thousands of small files.
SOONEST_SECONDS, LATEST_SECONDS = 10, 600
HOLD_PER_LEASE = 1.2
ABANDONED_SECONDS = 5


class OutputWriter:
    def __init__(self, context: Context, inventory: Inventory, params: Params) -> None:
        self._context = context
        self._inventory = inventory
        self._params = params
        self._plan = context.record.plan
        self.location = context.open_output()
        self._computed: dict[str, list[Row]] = {}
        self._reuses: list[Reuse] = []
        self._items: list[str] = []
        self._rows = self._bytes = 0
        self._errors_saved: int | None = None
        self._to_overwrite: Manifest | None = None  # It stands until there are rows to put in its place.
        self._opened_at = self._saved_at = time.monotonic()
        lasts = HOLD_PER_LEASE * context.settings.lease_seconds
        self._hold = Hold(self.location, context.lease.id, lasts, context.queue.has_batch)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._hold.release()

    def _open(self) -> None:
        location, request, lease = self.location, self._plan.request, self._context.lease
        manifest, self._version = read_manifest(location)
        record = self._context.current_record()
        anothers = manifest if manifest and manifest.batch != lease.id else None
        # What a request asked to have deleted cannot include what a later batch has written.
        self._superseded = record.superseded or bool(anothers and record.came_before(anothers.updated_at))
        if self._superseded:
            lease.mark("superseded")
        overwrite = bool(request.overwrite and anothers and not (record.opened or self._superseded))
        check_output(location, manifest, self._plan.recipe, request.params, overwrite=overwrite)
        location.drop_partial("", ABANDONED_SECONDS)
        source = without_secrets(request.source)
        if overwrite or not manifest:
            self._to_overwrite, manifest = manifest, Manifest.new(self._plan.recipe, source, lease.id)
        self._parts = PartWriter(location, manifest, self._inventory, lease.id)
        manifest.batch, manifest.source = lease.id, source
        manifest.settings = manifest.settings.continued_by(self._plan.recipe)
        self.manifest = manifest
        if errors := location.open(ERRORS):
            with errors.file, suppress(ValueError, KeyError, TypeError):  # They are only a hint to the breaker.
                lines: Any = BufferedReader(errors.file)
                if not overwrite:
                    self._inventory.note_old_failures(orjson.loads(line)["uri"] for line in lines)
        if not (self._to_overwrite and self._to_overwrite.parts):
            self._take_over()
            self._parts.drop_secrets()

    def _take_over(self) -> None:
        if old := self._to_overwrite:
            for name in (*(part.name for part in old.parts), old.next_part, REPORT):
                self.location.delete(name)
            self._to_overwrite = None
        self.save_manifest("running")  # From here on, an earlier dispatcher's attempt to save it fails.
        self._context.lease.mark("opened")

    def add(self, ended: EndedInput) -> None:
        """An input's rows all go in one part, so that it has all of them or none."""
        self._items.append(ended.item)
        if not ended.error:
            self._computed[ended.input.uri] = rows = self._rows_of(ended)
            self._rows += len(rows)
            self._bytes += len(ended.outcome)
        self._save_if_full()

    def reuse(self, reuses: list[Reuse]) -> None:
        """All at once, since a save may change the parts in which they were found."""
        rows = sum(reuse.donor.rows for reuse in reuses)
        self._reuses += reuses
        self._rows += rows
        self._bytes += rows * REUSED_ROW_BYTES
        self._save_if_full()

    def _rows_of(self, ended: EndedInput) -> list[Row]:
        outcome, given = orjson.loads(ended.outcome), ended.input
        result, duration = outcome["result"], outcome["media"][0].get("duration")
        base = {"uri": given.uri, "version": given.version, "model": self._plan.recipe.model}
        origin = {DIGEST: given.digest, BATCH: self._context.lease.id}
        if duration is None:
            return [base | {"start": None, "end": None} | origin | parts.result_columns(result)]
        if self._params.is_segmented:
            return [
                base | {"start": x.pop("start"), "end": x.pop("end")} | origin | parts.result_columns(x)
                for x in result["segments"]
            ]
        span = {"start": float(self._params.start), "end": min(self._params.end or duration, duration)}
        return [base | span | origin | parts.result_columns(result)]

    def _save_if_full(self) -> None:
        if self._bytes >= PART_BYTES or max(self._rows, len(self._items)) >= self._context.settings.part_rows:
            self.save()

    def save_if_due(self) -> None:
        self._hold.check()
        now = time.monotonic()
        patience = min(LATEST_SECONDS, max(SOONEST_SECONDS, (now - self._opened_at) / 4))
        if (self._items or self._reuses) and now - self._saved_at > patience:
            self.save()

    def save(self, *, final: bool = False) -> None:
        """Old errors go before the rows that replace them come."""
        began = time.monotonic()
        self._hold.check()
        self._context.lease.check()
        if self._plan.recipe.task == "embed" and self._computed:
            self._refuse_odd_vectors()
        self._save_errors(final)
        if self._to_overwrite and self._computed:
            self._take_over()
        self._parts.write(self._computed, self._reuses)
        self.save_manifest("running")
        forget(self._context, self._items)
        self._computed, self._reuses, self._items, self._rows, self._bytes = {}, [], [], 0, 0
        self._saved_at = time.monotonic()
        self._context.forecaster.spent("write", self._saved_at - began)

    def conclude(self) -> None:
        """After the last save of a run that has seen every input. Raises if it will not delete what was asked."""
        if self._to_overwrite:
            raise Refusal("overwrite_refused", "no input succeeded, so the results that were there have been kept")
        if self._plan.request.prune and not self._superseded:
            self._inventory.prune(force=self._plan.request.force)
            self.save()

    def save_manifest(self, status: BatchStatus) -> None:
        if not self._to_overwrite:
            as_of_now = self.manifest.model_copy(update=dict(self._inventory.tally) | {"status": status})
            self._version = as_of_now.save(self.location, self._version)

    def _refuse_odd_vectors(self) -> None:
        """An output's first save decides their length, by the most common one."""
        vectors = [(uri, row[EMBEDDING]) for uri, rows in self._computed.items() for row in rows if EMBEDDING in row]
        lengths = [len(vector) if parts.is_vector(vector) else 0 for _, vector in vectors]
        usual = self.manifest.vector_length or self._parts.usual_vector_length()
        if not usual and any(lengths):
            usual = Counter(filter(None, lengths)).most_common(1)[0][0]
        self.manifest.vector_length = usual
        for (uri, _), length in zip(vectors, lengths, strict=True):
            if length != usual and uri in self._computed:
                del self._computed[uri]
                fault = (
                    f"has {length} numbers, and the output's have {usual}" if length else "is not all finite numbers"
                )
                self._inventory.fail_after_all(uri, JobError("model_error", f"its vector {fault}"))

    def _save_errors(self, final: bool) -> None:
        """The file is written whole, so along the way only when it has grown by a tenth."""
        count, saved = self._inventory.tally.counts.failed, self._errors_saved
        if saved is None or count > (saved if final else 1.1 * saved):
            with tempfile.TemporaryFile() as file:
                file.writelines(orjson.dumps(row) + b"\n" for row in self._inventory.failures())
                file.seek(0)
                self.location.write(ERRORS, file)
            self._errors_saved = count
