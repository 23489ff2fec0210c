"""Lists of addresses, as people and spreadsheets save them: lines, a table, or JSON Lines."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import urljoin

from framequeue.schema.addresses import file_path, scheme, without_secrets
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind
from framequeue.storage.driver import Found

NAMES = ("url", "uri", "address", "path", "file", "filepath", "filename", "link", "key", "image", "video", "source")
SAMPLE_LINES = 200
ONE_COLUMN = "\x1f"  # A delimiter that no line has.
SCHEME = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|(file|data):")
UNDECODED = "\ufffd"
# Spaces, with those that come along when an address is copied from a page.
BLANKS = " \t\r\n\u00a0\u200b\ufeff"


class Cell(NamedTuple):
    line: int
    text: str
    fault: str | None = None
    heading: bool = False


def _refusal(reason: str) -> JobError:
    return JobError("invalid_input", f"the list {reason}")


def read_addresses(file: BinaryIO, source: str, column: str | None) -> Iterator[Found]:
    """A line that cannot be used is that line's error. A relative path starts from where the list is."""
    head = file.read(4)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise _refusal("is a workbook or an archive; save it as CSV")
    file.seek(0)
    lines = io.TextIOWrapper(file, json.detect_encoding(head), errors="replace")
    sample = list(islice(lines, SAMPLE_LINES))
    first = "".join(sample).lstrip(BLANKS)[:1]
    ending = source.partition("?")[0].rpartition(".")[2].lower()
    if first == "{" or ending in ("jsonl", "ndjson", "json"):
        cells = _json_cells(chain(sample, lines), column)
    else:
        cells = _table_cells(sample, lines, column, is_table=ending in ("csv", "tsv"))
    return (_found(cell, source) for cell in cells)


def _found(cell: Cell, source: str) -> Found:
    text, place = cell.text.strip(BLANKS), f"{source}#line={cell.line}"
    if not cell.fault and (cell.heading or not text):
        return Found(place, "", passed_over="heading" if cell.heading else "no_address")
    try:
        if cell.fault or UNDECODED in text:
            raise ValueError(cell.fault or f"{without_secrets(text)} is not UTF-8; save the list as UTF-8")
        text.encode()  # JSON can spell half a character.
        return Found(_absolute(text, source), text)
    except ValueError as error:
        return Found(place, "", error=JobError("invalid_input", f"line {cell.line}: {error}"), hides_inputs=True)


def _absolute(text: str, source: str) -> str:
    if scheme(text) in ("s3", "http", "https") and SCHEME.match(text):
        return scheme(text) + text[len(scheme(text)) :]
    if SCHEME.match(text) and scheme(text) != "file":
        raise ValueError(f"{without_secrets(text)[:100]} is not a path, or an s3:, http:, https: or file: address")
    if scheme(source) == "s3" and not SCHEME.match(text) and not text.startswith("/"):
        return "s3://" + posixpath.normpath(posixpath.join(posixpath.dirname(source[len("s3://") :]), text))
    if scheme(source) in ("http", "https") and not SCHEME.match(text):
        return urljoin(source, text)
    path = file_path(text) if SCHEME.match(text) else Path(text)
    if scheme(source) != "file":  # Whoever can write such a list need not be someone who may read these files.
        raise ValueError(f"{text} is a file, which only a list that is itself in a folder may name")
    return Path(posixpath.normpath(file_path(source).parent / path)).as_uri()


def _likeness(text: Any) -> int:
    """How much a value looks like the address of a picture or a video."""
    if not isinstance(text, str):
        return 0
    text = text.strip(BLANKS)
    is_absolute = bool(SCHEME.match(text)) or text.startswith("/")
    is_media = address_kind(text) in ("image", "video")
    return 4 if is_absolute and is_media else 2 if is_absolute else int(is_media)


def _plain(name: str) -> str:
    return name.strip(BLANKS).lower()


def _is_known(name: str) -> bool:
    return re.sub(r"[\s_-]", "", _plain(name)).removesuffix("s") in (*NAMES, "addres", "addresse")


def _choose(columns: dict[str, list[Any]], wanted: str | None) -> str:
    """The column with the best addresses. Between equals a usual name decides, or else the user must."""
    if wanted is not None:
        for number, name in enumerate(columns, 1):
            if _plain(wanted) in (_plain(name), str(number)):
                return name
        raise _refusal(f"has no column {wanted!r}; it has {', '.join(columns)}")
    scores = {name: min(2, max(map(_likeness, values), default=0)) for name, values in columns.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    known = [name for name in best if _is_known(name)]
    if len(chosen := known or best) != 1:
        raise _refusal(f"could have its addresses in any of the columns {', '.join(chosen)}; name one with --column")
    return chosen[0]


def _json_cells(lines: Iterable[str], column: str | None) -> Iterator[Cell]:
    def values() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(lines, 1):
            if line.strip(BLANKS):
                try:
                    yield number, json.loads(line.strip(BLANKS))
                except (ValueError, RecursionError):
                    yield number, None

    sample = list(islice(rest := values(), SAMPLE_LINES))
    if sample and not isinstance(sample[0][1], dict | str):
        raise _refusal(f"is not JSON Lines at line {sample[0][0]}: each line must be one whole object or string")
    objects = [value for _, value in sample if isinstance(value, dict)]
    field = _choose({name: [x.get(name) for x in objects] for x in objects for name in x}, column) if objects else ""
    for number, value in chain(sample, rest):
        address = value.get(field) if isinstance(value, dict) else value
        fault = f"it has no text in {field!r}" if isinstance(value, dict) else "it is not a JSON object or string"
        yield Cell(number, address) if isinstance(address, str) else Cell(number, "", fault)


def _rows(lines: Iterable[str], delimiter: str, *, is_table: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with its line number, and skips blank lines and comments."""
    # Outside a table a quote cannot run on: a stray one would swallow the lines after it.
    spans_lines = is_table and delimiter != ONE_COLUMN
    chunks = [(0, lines)] if spans_lines else ((number, [line]) for number, line in enumerate(lines))
    for before, chunk in chunks:
        reader = csv.reader(chunk, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if any(cell.strip(BLANKS) for cell in row) and not re.match(r"#(\s|#|\w+:)|#$", ",".join(row)):
                    yield before + reader.line_num, row
        except csv.Error as error:
            raise _refusal(f"cannot be read at line {before + reader.line_num}: {error}") from error


def _delimiter(sample: list[str], *, is_table: bool) -> str:
    """The one that leaves the most whole addresses. In plain text a comma is part of a name, unless a header has it."""
    if declared := re.match(r'(?i)"?sep=(.)', "".join(sample[:1])):
        return declared[1]
    scores = {}
    for delimiter in ("\t", ";", ",", "|", ONE_COLUMN) if is_table else (ONE_COLUMN, "\t", ";", ",", "|"):
        rows = [row for _, row in _rows(sample, delimiter, is_table=is_table)]
        named = any(len(row) > 1 and any(map(_is_known, row)) and not any(map(_likeness, row)) for row in rows)
        splits = 2 * sum(len(row) > 1 for row in rows) > len(rows)
        if delimiter == ONE_COLUMN or (splits and (is_table or named or delimiter == "\t")):
            scores[delimiter] = (named, sum(_likeness(cell) for row in rows for cell in row))
    return max(scores, key=lambda delimiter: scores[delimiter])


def _table_cells(sample: list[str], rest: Iterable[str], column: str | None, *, is_table: bool) -> Iterator[Cell]:
    delimiter = _delimiter(sample, is_table=is_table)
    rows = _rows(chain(sample, rest), delimiter, is_table=is_table or delimiter != ONE_COLUMN)
    if not (first := list(islice(rows, SAMPLE_LINES))):
        return
    # The header is the row with a usual name, or else the last before the addresses. Titles may be above it.
    plain = next((at for at, (_, row) in enumerate(first) if any(map(_likeness, row))), None)
    named = (at + 1 for at, (_, row) in enumerate(first[:plain]) if any(map(_is_known, row)))
    start = next(named, plain or 0)
    header = first[start - 1][1] if start else []
    width = max(len(row) for _, row in first)
    names = [name if name.strip(BLANKS) and header.count(name) == 1 else "" for name in header] + [""] * width
    names = [name or str(number) for number, name in enumerate(names[:width], 1)]
    columns = {name: [row[at] for _, row in first[start:] if at < len(row)] for at, name in enumerate(names)}
    at = names.index(_choose(columns, column))
    yield from (Cell(number, "", heading=True) for number, _ in first[:start])
    for number, row in chain(first[start:], rows):
        later_lines = (line for cell in row for line in cell.split("\n")[1:])
        if any(_likeness(text) for line in later_lines for text in line.split(delimiter)):
            yield Cell(number, "", "a quote that was left open has swallowed the addresses above this line")
        else:
            yield Cell(number, "".join(row[at : at + 1]), heading=row == header)
