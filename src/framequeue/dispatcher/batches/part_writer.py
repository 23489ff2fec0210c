"""The parts of one output. An input's new rows take the place of its old ones in one write of one part."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from framequeue.dispatcher.batches.inventory import Inventory
from framequeue.dispatcher.batches.reuse import Reuse
from framequeue.outputs import parts
from framequeue.outputs.manifest import Manifest, Part
from framequeue.outputs.parts import BATCH, DIGEST, EMBEDDING, Contents, Row
from framequeue.schema.addresses import without_secrets
from framequeue.storage.driver import ABSENT, Driver, FileChanged

READERS = 4


class PartWriter:
    """Keeps the manifest's list of parts and the inventory up to date. Saving the manifest is the caller's job."""

    def __init__(self, location: Driver, manifest: Manifest, inventory: Inventory, batch: str) -> None:
        """Only reads. Believes the parts over the manifest, which may be a step behind."""
        self._location = location
        self._manifest = manifest
        self._inventory = inventory
        self._batch = batch
        self._schema = parts.BASE
        self._schemas: dict[str, pa.Schema] = {}
        manifest.add_part(0)
        with ThreadPoolExecutor(READERS) as pool:
            for start in range(0, len(manifest.parts), READERS):
                some = manifest.parts[start : start + READERS]
                read = pool.map(lambda part: self._read(part, ["uri", "version", DIGEST, BATCH]), some)
                for part, contents in zip(some, read, strict=True):
                    if contents:
                        part.rows, self._schemas[part.name] = len(contents.rows), contents.schema
                        self._schema = parts.merged(self._schema, contents.schema)
                        inventory.note_rows(part.name, contents.rows, batch)
        inventory.end_loading()
        if manifest.parts[-1].name not in self._schemas:
            # The name is kept: a dispatcher that has been frozen may yet write it, and only one of us can.
            manifest.next_part = manifest.parts[-1].name
        manifest.parts = [part for part in manifest.parts if part.name in self._schemas]

    def usual_vector_length(self) -> int | None:
        """By the largest part, since 0.4.0 kept vectors of any length."""
        if not self._manifest.parts:
            return None
        rows = self._read_again(max(self._manifest.parts, key=lambda part: part.rows), [EMBEDDING]).rows
        lengths = Counter(len(row[EMBEDDING]) for row in rows if parts.is_vector(row.get(EMBEDDING)))
        return lengths.most_common(1)[0][0] if lengths else None

    def drop_secrets(self) -> None:
        """From the addresses in rows that 0.4.0 wrote."""
        if tainted := self._inventory.take_parts_with_secrets():
            self._manifest.parts = [x for x in self._manifest.parts if self._refresh(x, [], anyway=x.name in tainted)]

    def write(self, computed: dict[str, list[Row]], reuses: list[Reuse]) -> None:
        """Also drops what the inventory has pruned."""
        if self._manifest.settings.format == "parquet":
            self._schema = parts.widened(self._schema, [row for rows in computed.values() for row in rows])
        moved_from = {reuse.input.uri: reuse.donor for reuse in reuses if reuse.moves}
        arrivals: defaultdict[str | None, list[Row]] = defaultdict(list)  # By part. None is the new one.
        for uri, rows in (computed | self._reused_rows(reuses)).items():
            predecessors = [old for old in (self._inventory.written(uri), moved_from.get(uri)) if old]
            arrivals[predecessors[0].part if predecessors else None] += rows
            for old in predecessors:
                self._inventory.retire(old)
        self._manifest.parts = [part for part in self._manifest.parts if self._refresh(part, arrivals[part.name])]
        if arrivals[None]:
            self._write(self._manifest.next_part, arrivals[None], ABSENT)
            self._manifest.add_part(len(arrivals[None]))

    def _reused_rows(self, reuses: list[Reuse]) -> dict[str, list[Row]]:
        """All are read before any part changes, since two files may have changed places."""
        reused = {}
        for part in self._manifest.parts:
            if wanted := [reuse for reuse in reuses if reuse.donor.part == part.name]:
                by_input = defaultdict(list)
                for row in self._read_again(part).rows:
                    by_input[row["uri"], row["version"]].append(row)
                for given, donor, _ in wanted:
                    if not (rows := by_input[donor.uri, donor.version]):
                        raise FileChanged.of(self._location.url + part.name)
                    stamp = {"uri": given.uri, "version": given.version, DIGEST: given.digest}
                    reused[given.uri] = [row | stamp for row in rows]
        return reused

    def _refresh(self, part: Part, arrivals: list[Row], *, anyway: bool = False) -> bool:
        """Swaps a part's stale rows for their successors, and gives it the others' columns. Whether any row is left."""
        stale = self._inventory.take_stale(part.name) | {row["uri"] for row in arrivals}
        if not (stale or anyway) and self._schemas[part.name] == self._schema:
            return True
        contents = self._read_again(part)
        rows = [row | {"uri": without_secrets(row["uri"])} for row in contents.rows if row["uri"] not in stale]
        if rows := rows + arrivals:
            self._write(part.name, rows, contents.version)
        else:
            self._location.delete(part.name)
        self._inventory.note_rows(part.name, arrivals, self._batch)
        part.rows = len(rows)
        return bool(rows)

    def _read(self, part: Part, columns: list[str] | None = None) -> Contents | None:
        if contents := parts.read_part(self._location, part.name, columns):
            for row in contents.rows:
                row[BATCH] = row.get(BATCH) or part.batch  # 0.4.0 noted it only for the whole part.
        return contents

    def _read_again(self, part: Part, columns: list[str] | None = None) -> Contents:
        if (contents := self._read(part, columns)) is None:
            raise FileChanged.of(self._location.url + part.name)
        return contents

    def _write(self, name: str, rows: list[Row], replacing: str) -> None:
        self._location.write(name, parts.encode(name, rows, self._schema), replacing)
        self._schemas[name] = self._schema
