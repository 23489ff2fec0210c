"""Any task's results as columns."""

import duckdb
import pandas
import pytest

from framequeue.store.outputs import parts
from framequeue.store.places.folder import FolderPlace
from tests.support.batches import fill, manifest, rows
from tests.support.inputs import picture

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
    (place := FolderPlace(tmp_path)).write("a.parquet", parts.encode("a.parquet", found, schema))
    back = parts.read_part(place, "a.parquet")
    assert [(row["value"], row["result_model"]) for row in back.rows] == [(value, "its own") for value in values]
    assert str(duckdb.sql(f"SELECT value FROM '{tmp_path}/a.parquet'").types[0]) == column_type
    assert (len(pandas.read_parquet(tmp_path)), back.schema) == (len(values), schema)


def test_a_field_that_appears_late_is_added_to_every_part(batches, source, out):
    """Readers take their columns from the first file."""
    fill(source, 12)
    batches.run(source, out, task="embed")
    (source / "black.png").write_bytes(picture([0, 0, 0]))
    batches.run(source, out, task="embed")
    assert len(manifest(out)["parts"]) == 3
    assert [row["uri"] for row in rows(out) if row["warnings"]] == [(source / "black.png").as_uri()]
    assert str(duckdb.sql(f"SELECT embedding, warnings FROM '{out}/results/*.parquet'").types[0]) == "FLOAT[]"
