"""What the source has, set against what the output has. It is on disk, so its size costs no memory."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from framequeue.dispatcher.batches.digests import SourceFile, etag_digest
from framequeue.outputs.parts import BATCH, DIGEST, Row
from framequeue.schema.addresses import without_secrets, without_secrets_in
from framequeue.schema.batch import Tally
from framequeue.schema.errors import JobError
from framequeue.storage.driver import Found

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -65536;
-- `fate` is 'unknown' until its rows have been wanted for another address, and then 'stays' or 'moved'.
CREATE TABLE written (
    uri TEXT PRIMARY KEY, version TEXT, digest TEXT, part TEXT, ours INT, rows INT, secret_url TEXT,
    fate TEXT DEFAULT 'unknown'
) WITHOUT ROWID;
CREATE TABLE failed_before (uri TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE seen (uri TEXT PRIMARY KEY, version TEXT, secret_url TEXT) WITHOUT ROWID;
CREATE TABLE todo (uri TEXT, version TEXT, size INT, secret_url TEXT);
CREATE TABLE stale (part TEXT, uri TEXT, PRIMARY KEY (part, uri)) WITHOUT ROWID;
CREATE TABLE failures (uri TEXT, code TEXT, message TEXT);
-- 0.4.0 wrote an address once for each of its signatures. The latest rows stand.
CREATE TRIGGER doubles BEFORE INSERT ON written BEGIN
    INSERT INTO stale SELECT part, coalesce(secret_url, uri) FROM written WHERE uri = NEW.uri;
END;
"""
WRITTEN = "SELECT uri, version, digest, part, ours, rows FROM written"
GONE = "FROM written WHERE fate != 'moved' AND uri NOT IN (SELECT uri FROM seen)"


class Refusal(JobError):
    """A batch has done its work, and will not delete what it was asked to."""


class Written(NamedTuple):
    """An input that has rows."""

    uri: str
    version: str
    digest: str | None
    part: str
    ours: bool  # This batch computed them.
    rows: int


class Inventory:
    def __init__(self, lacks_digest: Callable[[Found], bool] = lambda found: False) -> None:
        """`lacks_digest` says whether an unchanged input whose rows have no digest should be read for one."""
        self._db = sqlite3.connect("")  # An unnamed file, which not even a crash leaves behind.
        self._db.executescript(SCHEMA)
        self._lacks_digest = lacks_digest
        self.tally = Tally()
        self.inputs_before = self._rows_before = 0
        self._fed = 0
        self._saw_everything = True

    def close(self) -> None:
        self._db.close()

    @property
    def complete(self) -> bool:
        return self.tally.listed and not self.tally.pending

    # What the output has

    def note_rows(self, part: str, rows: list[Row], batch: str) -> None:
        counts = Counter(row["uri"] for row in rows)
        entries = []
        for url, row in {row["uri"]: row for row in rows}.items():
            uri, digest = without_secrets(url), row.get(DIGEST) or etag_digest(url, row["version"])
            entries.append(
                (uri, row["version"], digest, part, row[BATCH] == batch, counts[url], url if url != uri else None)
            )
        self._db.executemany("INSERT OR REPLACE INTO written VALUES (?, ?, ?, ?, ?, ?, ?, 'unknown')", entries)

    def end_loading(self) -> None:
        self._db.execute("CREATE INDEX contents ON written (digest, fate) WHERE digest IS NOT NULL")
        self.inputs_before, self._rows_before = self._db.execute("SELECT count(*), total(rows) FROM written").fetchone()

    def take_parts_with_secrets(self) -> set[str]:
        parts = {part for (part,) in self._db.execute("SELECT part FROM written WHERE secret_url IS NOT NULL")}
        self._db.execute("UPDATE written SET secret_url = NULL WHERE secret_url IS NOT NULL")
        return parts

    def note_old_failures(self, uris: Iterable[str]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO failed_before VALUES (?)", ((without_secrets(x),) for x in uris))

    def failed_before(self, uri: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM failed_before WHERE uri = ?", [uri]).fetchone())

    def _first_written(self, condition: str, value: str) -> Written | None:
        found = self._db.execute(f"{WRITTEN} WHERE {condition} LIMIT 1", [value]).fetchone()
        return Written(*found) if found else None

    def written(self, uri: str) -> Written | None:
        return self._first_written("uri = ? AND fate != 'moved'", uri) if self.inputs_before else None

    def twin(self, digest: str) -> Written | None:
        """Any input of that content."""
        return self._first_written("digest = ?", digest)

    def next_missing_twin(self, digest: str) -> Written | None:
        """An input of that content that the listing has not come to, and that has not been given before."""
        while twin := self._first_written("digest = ? AND fate = 'unknown'", digest):
            self._db.execute("UPDATE written SET fate = 'stays' WHERE uri = ?", [twin.uri])
            if self.url_of(twin.uri) is None:
                return twin
        return None

    def note_move(self, old: Written) -> None:
        self._db.execute("UPDATE written SET fate = 'moved' WHERE uri = ?", [old.uri])
        self.tally.moved += 1
        self.tally.gone -= self.tally.listed and self.url_of(old.uri) is None

    def retire(self, old: Written) -> None:
        """Its rows leave their part when that is next written."""
        self._db.execute("INSERT OR IGNORE INTO stale VALUES (?, ?)", [old.part, old.uri])
        self._db.execute("DELETE FROM written WHERE uri = ?", [old.uri])

    def take_stale(self, part: str) -> set[str]:
        """The inputs whose rows must leave a part."""
        stale = {uri for (uri,) in self._db.execute("SELECT uri FROM stale WHERE part = ?", [part])}
        self._db.execute("DELETE FROM stale WHERE part = ?", [part])
        return stale

    def prune(self, *, force: bool) -> None:
        """Not if part of the source could not be read: its inputs may all be there."""
        if not self._saw_everything:
            return
        inputs, rows = self._db.execute(f"SELECT count(*), total(rows) {GONE}").fetchone()
        if not force and (2 * inputs > self.inputs_before or 2 * rows > self._rows_before):
            share = f"{inputs:,} of the output's {self.inputs_before:,} inputs ({rows:,.0f} rows)"
            advice = "check that all of the source is mounted, and add --force if they have really gone"
            raise Refusal("prune_refused", f"nothing was pruned, since that would drop {share}; {advice}")
        self._db.execute(f"INSERT OR IGNORE INTO stale SELECT part, uri {GONE}")
        self.tally.pruned, self.tally.gone = inputs, 0

    # What the source has

    def url_of(self, uri: str) -> str | None:
        """The address that the source gives for an input, if it has been listed."""
        found = self._db.execute("SELECT secret_url FROM seen WHERE uri = ?", [uri]).fetchone()
        return (found[0] or uri) if found else None

    def add(self, page: list[Found]) -> None:
        for found in page:
            written = self.written(found.uri)
            if written and found.error and found.error.code == "input_not_found":
                continue  # A list still names it, but it has gone.
            entry = (found.uri, found.version, found.secret_url)
            is_new = self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, ?, ?)", entry).rowcount
            if not (is_new or found.passed_over) and self._is_namesake(found):
                message = "two addresses differ only in their passwords or signatures, and give different files"
                self._add_work(found._replace(error=JobError("invalid_input", message)))
            elif reason := found.passed_over or (None if is_new else "duplicate"):
                self.tally.passed_over[reason] = self.tally.passed_over.get(reason, 0) + 1
            elif written and (found.error or self._is_up_to_date(written, found)):
                self.tally.unchecked += bool(found.error)
                self._count_as_kept(written)
            else:
                self._add_work(found)

    def _is_namesake(self, found: Found) -> bool:
        query = "SELECT 1 FROM seen WHERE uri = ? AND secret_url != ? AND version NOT IN (?, '')"
        return bool(found.version and self._db.execute(query, [found.uri, found.secret_url, found.version]).fetchone())

    def _is_up_to_date(self, written: Written, found: Found) -> bool:
        return found.version == written.version and bool(written.digest or not self._lacks_digest(found))

    def _count_as_kept(self, written: Written) -> None:
        self.tally.counts.succeeded += written.ours
        self.tally.counts.reused += not written.ours

    def _add_work(self, found: Found) -> None:
        self.tally.pending += 1
        self.tally.bytes += found.size
        if found.error and found.error_is_final:
            self._saw_everything &= not found.hides_inputs
            self.end(found.uri, found.error)
        else:
            entry = (found.uri, found.version, found.size, found.secret_url)
            self._db.execute("INSERT INTO todo VALUES (?, ?, ?, ?)", entry)

    def end_listing(self) -> None:
        if not self.tally.pending + self.tally.counts.total:
            skipped = ", ".join(f"{count} {reason}" for reason, count in self.tally.passed_over.items())
            raise JobError("no_inputs", f"the source has no pictures or videos (passed over: {skipped or 'nothing'})")
        self.tally.gone = self._db.execute(f"SELECT count(*) {GONE}").fetchone()[0]
        self.tally.listed = True

    # What is to do

    def next_inputs(self, count: int) -> list[SourceFile]:
        rows = self._db.execute("SELECT * FROM todo WHERE rowid > ? LIMIT ?", [self._fed, count]).fetchall()
        self._fed += len(rows)
        return [SourceFile(*row) for row in rows]

    def written_sizes(self) -> set[int]:
        """Of the files whose digests are known. A file's version starts with its size."""
        query = "SELECT DISTINCT CAST(version AS INT) FROM written WHERE digest LIKE 'sha256:%'"
        return {size for (size,) in self._db.execute(query)}

    def end(self, uri: str, error: JobError | None) -> None:
        self.tally.pending -= 1
        if error is None:
            self.tally.counts.succeeded += 1
        else:
            self._note_failure(uri, error)

    def end_as_reused(self, given: SourceFile, donor: Written) -> None:
        self.tally.pending -= 1
        self.tally.bytes -= given.size
        self._count_as_kept(donor)

    def fail_after_all(self, uri: str, error: JobError) -> None:
        self.tally.counts.succeeded -= 1
        self._note_failure(uri, error)

    def _note_failure(self, uri: str, error: JobError) -> None:
        self.tally.counts.failed += 1
        self.tally.outdated += bool(self.written(uri))
        self.tally.failures[error.code] = self.tally.failures.get(error.code, 0) + 1
        message = without_secrets_in(error.message.encode(errors="replace").decode())
        self._db.execute("INSERT INTO failures VALUES (?, ?, ?)", [uri, error.code, message])

    def failures(self, code: str | None = None) -> Iterator[dict[str, str]]:
        rows = self._db.execute("SELECT * FROM failures WHERE code = coalesce(?, code)", [code])
        return (dict(zip(("uri", "code", "message"), row, strict=True)) for row in rows)
