"""Any task's results as columns."""

import duckdb
import pandas
import pytest

from framequeue.outputs import parts
from framequeue.storage.folder import FolderDriver

SCORES = [{"continuation": "yes", "logprob": -0.5, "tokens": ["y", "es"], "logprobs": [-0.25, -0.25]}]


@pytest.mark.parametrize(
    ("values", "column_type"),
    [
        ([SCORES, SCORES], "STRUCT(continuation VARCHAR, logprob DOUBLE, tokens VARCHAR[], logprobs DOUBLE[])[]"),
        ([None, 1, 2.5], "DOUBLE"),
        ([[], ["a"]], "VARCHAR[]"),
        ([1, "one", {"a": [1]}], "JSON"),
        ([{}, {}], "JSON"),
        ([{f"key {n}": n for n in range(200)}], "JSON"),
        ([2**64 - 1], "JSON"),
    ],
)
@pytest.mark.parametrize("at_once", [True, False])
def test_a_column_holds_whatever_a_model_gives(tmp_path, values, column_type, at_once):
    found = [{"uri": "a"} | parts.result_columns({"value": value, "model": "its own"}) for value in values]
    schema = parts.BASE
    for some in [found] if at_once else [[row] for row in found]:
        schema = parts.widened(schema, some)
    (place := FolderDriver(tmp_path)).write("a.parquet", parts.encode("a.parquet", found, schema))
    back = parts.read_part(place, "a.parquet")
    assert [(row["value"], row["result_model"]) for row in back.rows] == [(value, "its own") for value in values]
    assert str(duckdb.sql(f"SELECT value FROM '{tmp_path}/a.parquet'").types[0]) == column_type
    assert (len(pandas.read_parquet(tmp_path)), back.schema) == (len(values), schema)
