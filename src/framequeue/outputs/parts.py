"""Rows as Parquet or JSON Lines. A result's fields become columns, whatever the task."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from framequeue.schema.errors import JobError
from framequeue.storage.driver import Driver

Row = dict[str, Any]

EMBEDDING, DIGEST, BATCH = "embedding", "input_digest", "computed_by"
BASE = pa.schema(
    {"uri": pa.string(), "version": pa.string(), "model": pa.string(), "start": pa.float64(), "end": pa.float64()}
    | {DIGEST: pa.string(), BATCH: pa.string()}
)
JSON = pa.json_()
# Longer than this, a type is that of an object whose keys are data.
LONGEST_TYPE = 1000
MISFITS = (pa.ArrowException, OverflowError)


class Contents(NamedTuple):
    rows: list[Row]
    schema: pa.Schema
    version: str


def result_columns(result: dict[str, Any]) -> Row:
    """A row is of one input, so the fields that have an entry for each input give just theirs."""
    columns = {f"result_{name}" if name in BASE.names else name: value for name, value in result.items()}
    match columns.get("embeddings"):
        case [[float() | int() | None, *_] as vector] if EMBEDDING not in columns:
            columns = {EMBEDDING: _as_floats(vector)} | columns
            del columns["embeddings"]
    match columns.get("labels"):
        case [list() as ranking]:
            columns["labels"] = ranking
    return columns


def _as_floats(values: Any) -> NDArray[np.float32]:
    """What float32 cannot hold becomes NaN or infinite."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, np.float32)
    except (TypeError, ValueError):
        return np.array([np.nan], np.float32)


def is_vector(value: object) -> bool:
    """Whether it is a row of finite numbers."""
    array = _as_floats(value)
    return array.ndim == 1 and array.size > 0 and bool(np.isfinite(array).all())


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def merged(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """The schema that holds the rows of both. A column that no one type fits is JSON text."""
    types = dict(zip(first.names, first.types, strict=True))
    for field in second:
        try:
            pair = [pa.schema([field]), pa.schema({field.name: types.get(field.name, field.type)})]
            common = pa.unify_schemas(pair[::-1], promote_options="permissive").types[0]
        except MISFITS:
            common = JSON
        types[field.name] = JSON if len(str(common)) > LONGEST_TYPE or "struct<>" in str(common) else common
    return pa.schema(types)


def widened(schema: pa.Schema, rows: list[Row]) -> pa.Schema:
    types = {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in BASE.names):
        try:
            types[name] = pa.array([row.get(name) for row in rows]).type
        except MISFITS:
            types[name] = JSON
    return merged(schema, pa.schema(types))


def encode(name: str, rows: list[Row], schema: pa.Schema) -> BinaryIO:
    if name.endswith(".jsonl"):
        return BytesIO(b"".join(_dumps(row) + b"\n" for row in rows))
    columns = []
    for field in schema:
        values = [row.get(field.name) for row in rows]
        if field.type == JSON:
            values = [None if value is None else _dumps(value) for value in values]
        columns.append(pa.array(values, field.type))
    pq.write_table(
        pa.table(columns, schema=schema), file := BytesIO(), compression="zstd", use_dictionary=["model", BATCH]
    )
    file.seek(0)
    return file


@contextmanager
def _readable(location: Driver, name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, KeyError, OSError) as error:
        message = f"{location.url}{name} cannot be read ({error}); delete it, and a batch will make its rows again"
        raise JobError("output_failed", message) from error


def read_part(location: Driver, name: str, columns: list[str] | None = None) -> Contents | None:
    """None if the part is not there. Vectors come as NumPy arrays."""
    if (opened := location.open(name)) is None:
        return None
    with opened.file, _readable(location, name):
        if name.endswith(".jsonl"):
            rows = (orjson.loads(line) for line in BytesIO(opened.file.read()))
            return Contents([{x: row.get(x) for x in columns or row} for row in rows], BASE, opened.version)
        file = pq.ParquetFile(opened.file)
        table = file.read(columns, use_threads=False)
        values = [_values(table[column]) for column in table.column_names]
        whole = [dict(zip(table.column_names, row, strict=True)) for row in zip(*values, strict=True)]
        return Contents(whole, file.schema_arrow, opened.version)


def _values(column: pa.ChunkedArray) -> list[Any]:
    if column.type == pa.list_(pa.float32()):
        return list(column.to_numpy())
    if column.type == JSON:
        return [None if text is None else orjson.loads(text) for text in column.to_pylist()]
    return list(column.to_pylist())
