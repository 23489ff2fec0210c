"""Run as a module, this prints the document: see `make openapi`."""

import json
import re
import tempfile
from pathlib import Path

from framequeue.api.app import create_app
from framequeue.api.service import Service
from framequeue.settings import Settings


def document():
    with tempfile.TemporaryDirectory() as folder:
        return create_app(Service(Settings(data=folder, catalog=None, storage_url=None))).openapi()


def test_the_committed_document_is_current():
    committed = json.loads((Path(__file__).parents[2] / "api" / "openapi.json").read_text())
    assert committed == document(), "run `make openapi`"


def test_every_reference_resolves():
    whole = document()
    references = set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(whole)))
    assert references == {f"#/components/schemas/{name}" for name in whole["components"]["schemas"]}


if __name__ == "__main__":
    print(json.dumps(document(), indent=2))
