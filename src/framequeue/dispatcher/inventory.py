"""What the source has, set against what the output has. It is on disk, so its size costs no memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from framequeue.jobs.batch import Tally
from framequeue.jobs.errors import JobError
from framequeue.store.places import Found

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -65536;
CREATE TABLE written (uri TEXT PRIMARY KEY, version TEXT, part TEXT, ours INT) WITHOUT ROWID;
CREATE TABLE failed_before (uri TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE seen (uri TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE todo (uri TEXT, version TEXT);
CREATE TABLE stale (part TEXT, uri TEXT, PRIMARY KEY (part, uri)) WITHOUT ROWID;
CREATE TABLE failures (uri TEXT, code TEXT, message TEXT);
"""
GONE = "FROM written WHERE uri NOT IN seen"


class Input(NamedTuple):
    uri: str
    version: str
    reads: int = 1


class Inventory:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # An unnamed file, which not even a crash leaves behind.
        self._db.executescript(SCHEMA)
        self.tally = Tally()
        self._fed = 0
        self._saw_everything = True

    def close(self) -> None:
        self._db.close()

    @property
    def complete(self) -> bool:
        return self.tally.listed and not self.tally.pending

    def note_rows(self, part: str, versions: dict[str, str], *, ours: bool) -> None:
        rows = ((uri, version, part, ours) for uri, version in versions.items())
        self._db.executemany("INSERT OR REPLACE INTO written VALUES (?, ?, ?, ?)", rows)

    def note_old_failures(self, uris: Iterable[str]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO failed_before VALUES (?)", ((uri,) for uri in uris))

    def failed_before(self, uri: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM failed_before WHERE uri = ?", [uri]).fetchone())

    def add(self, page: list[Found]) -> None:
        for found in page:
            written = self._db.execute("SELECT version, part, ours FROM written WHERE uri = ?", [found.uri]).fetchone()
            if written and found.error and found.error.code == "input_not_found":
                continue  # A list still names it, but it has gone.
            is_new = self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [found.uri]).rowcount
            if reason := found.passed_over or (None if is_new else "duplicate"):
                self.tally.passed_over[reason] = self.tally.passed_over.get(reason, 0) + 1
            elif written and (found.error or found.version == written[0]):
                self.tally.unchecked += bool(found.error)
                self.tally.counts.succeeded += written[2]
                self.tally.counts.reused += not written[2]
            else:
                self._add_work(found, written and written[1])

    def _add_work(self, found: Found, stale_in: str | None) -> None:
        self.tally.pending += 1
        self.tally.bytes += found.size
        if stale_in:
            self._db.execute("INSERT INTO stale VALUES (?, ?)", [stale_in, found.uri])
        if found.error and found.error_is_final:
            self._saw_everything &= not found.hides_inputs
            self.end(found.uri, found.error)
        else:
            self._db.execute("INSERT INTO todo VALUES (?, ?)", [found.uri, found.version])

    def end_listing(self) -> None:
        if not self.tally.pending + self.tally.counts.total:
            skipped = ", ".join(f"{count} {reason}" for reason, count in self.tally.passed_over.items())
            raise JobError("no_inputs", f"the source has no pictures or videos (passed over: {skipped or 'nothing'})")
        self.tally.gone = self._db.execute(f"SELECT count(*) {GONE}").fetchone()[0]
        self.tally.listed = True

    def next_inputs(self, count: int) -> list[Input]:
        rows = self._db.execute("SELECT * FROM todo WHERE rowid > ? LIMIT ?", [self._fed, count]).fetchall()
        self._fed += len(rows)
        return [Input(*row) for row in rows]

    def sample(self, count: int) -> list[Input]:
        return [Input(*row) for row in self._db.execute("SELECT * FROM todo ORDER BY random() LIMIT ?", [count])]

    def end(self, uri: str, error: JobError | None) -> None:
        self.tally.pending -= 1
        if error is None:
            self.tally.counts.succeeded += 1
            return
        self.tally.counts.failed += 1
        self.tally.failures[error.code] = self.tally.failures.get(error.code, 0) + 1
        message = error.message.encode(errors="replace").decode()
        self._db.execute("INSERT INTO failures VALUES (?, ?, ?)", [uri, error.code, message])

    def failures(self, code: str | None = None) -> Iterator[dict[str, str]]:
        rows = self._db.execute("SELECT * FROM failures WHERE code = coalesce(?, code)", [code])
        return (dict(zip(("uri", "code", "message"), row, strict=True)) for row in rows)

    def prune(self) -> None:
        """Not if part of the source could not be read: its inputs may all be there."""
        if self._saw_everything:
            self._db.execute(f"INSERT INTO stale SELECT part, uri {GONE}")
            self.tally.pruned, self.tally.gone = self.tally.gone, 0

    def take_stale(self, part: str) -> set[str]:
        """The inputs whose rows must leave a part."""
        stale = {uri for (uri,) in self._db.execute("SELECT uri FROM stale WHERE part = ?", [part])}
        self._db.execute("DELETE FROM stale WHERE part = ?", [part])
        return stale
