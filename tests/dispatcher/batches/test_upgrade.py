"""An output that 0.4.0 wrote opens and goes on.

It is of a list of six files and two web addresses, one of them missing, that was run twice with different signatures.
"""

import os
import re
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.batches import counts, rows, written_text
from tests.support.inputs import GREEN, picture, web_server

WRITTEN = Path(__file__).with_name("written_by_0.4.0")


@pytest.fixture
def listed(source, out):
    """The list, signed once more. The output is put in place, with only its addresses' folder and port changed."""
    shutil.copytree(WRITTEN, out.parent, dirs_exist_ok=True)
    for path in source.iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))

    def answer(request):
        return (200, {"ETag": "one"}, picture(GREEN)) if request.path.startswith("/a.png") else (404, {}, b"")

    with web_server(answer) as port:
        for part in (out / "results").iterdir():
            table = pyarrow.parquet.read_table(part)
            uris = [uri.replace("file:///tmp/photos/in", source.as_uri()) for uri in table["uri"].to_pylist()]
            uris = pyarrow.array(re.sub(r":\d+/", f":{port}/", uri) for uri in uris)
            pyarrow.parquet.write_table(table.set_column(0, "uri", uris), part)
        signed = [f"http://me:hunter2@127.0.0.1:{port}/{name}.png?Expires=3&Signature=hunter2third" for name in "ab"]
        (listed := out.with_name("list.txt")).write_text("\n".join([*map(str, source.iterdir()), *signed]))
        yield listed


def vectors(out):
    return sorted((row["uri"].rpartition("/")[2].partition("?")[0], str(row["embedding"])) for row in rows(out))


def test_it_goes_on_with_nothing_computed_and_loses_its_secrets(batches, listed, source, out):
    before = vectors(out)
    assert (len(before), "hunter2" in written_text(out)) == (8, True)
    batch = batches.run(listed, out, task="embed")
    assert (batch["counts"], batch["gone"], vectors(out)) == (counts(0, 1, 7), 0, sorted(set(before)))
    assert "hunter2" not in written_text(out)

    # Its files are known by their content from now on.
    source.rename(renamed := source.with_name("renamed"))
    (renamed / "new.png").write_bytes(picture())
    batch = batches.run(renamed, out, task="embed")
    assert (batch["counts"], batch["moved"], len(rows(out))) == (counts(1, 0, 6), 6, 8)


def test_search_passes_over_its_broken_vectors(batches, listed, out):
    reply = batches.api.post("/v1/search", json={"out": out.as_uri(), "query": {"text": "0 1 0"}})
    found = {match["uri"].rpartition("/")[2]: round(match["score"], 3) for match in reply.json()["matches"]}
    assert found == {"a.png": 1, "large.png": 0.707, "0000.png": 0, "0001.png": 0, "0002.png": 0}
    assert "hunter2" not in reply.text
