"""An output holds the rows of one model, and vectors that can be compared."""

import re

import pytest

from framequeue.catalog import load_catalog
from framequeue.models.fingerprint import code_digest
from tests.dispatcher.batches.conftest import start_fleet
from tests.support.batch_models import NOT_A_NUMBER, NOT_UNIT, TOO_LARGE, TOO_LONG
from tests.support.batches import Batches, counts, fill, json_lines, manifest, rows
from tests.support.inputs import BLUE, RED, picture

PLUG_IN = """
from batch_models import Colours

class First(Colours):
    def answer(self, request):
        from shades import SHADE
        return super().answer(request) | {"shade": SHADE}

class Second(First): ...
"""


class Shop:
    """A folder with a catalog, a plug-in and its weights."""

    def __init__(self, folder):
        (folder / "weights" / "deep").mkdir(parents=True)
        self.catalog, self.helper = folder / "catalog.toml", folder / "shades.py"
        self.weights = folder / "weights" / "deep" / "model.onnx"
        (folder / "shaded.py").write_text(PLUG_IN)
        self.helper.write_text("SHADE = 1")
        self.weights.write_text("one")
        self.list()

    def list(self, name="First", more=""):
        self.catalog.write_text(f'[models.colours]\nclass = "shaded:{name}"\nsource = "./weights"\n{more}')


@pytest.fixture
def shop(own_site, tmp_path):
    shop = Shop(tmp_path / "shop")
    own_site.values["catalog"] = shop.catalog
    return shop


def search(batches, out, text="1 0 0"):
    return batches.api.post("/v1/search", json={"out": out.as_uri(), "query": {"text": text}})


@pytest.mark.slow
def test_another_class_code_or_weights_is_refused_unless_a_revision_vouches(shop, own_site, source, out):
    fill(source, 2)
    batches, request = start_fleet(own_site.start_valkey()), {"task": "embed", "model": "colours"}
    batches.run(source, out, **request)
    for file, named in ((shop.helper, "code"), (shop.weights, "weight files")):
        file.write_text((before := file.read_text()) + "0")
        for reply in (batches.post(source, out, **request), search(batches, out)):
            assert (reply.status_code, f"made with {named}" in reply.json()["detail"]) == (409, True)
        file.write_text(before)
    assert batches.run(source, out, **request)["counts"] == counts(reused=2)

    shop.list("Second")
    refusal = Batches(own_site.listen("api")).post(source, out, **request).json()["detail"]
    assert "class 'shaded:First', not 'shaded:Second'" in refusal
    shop.list("Second", re.search('revision = "[^"]+"', refusal)[0])
    batches.dispatcher.stop()
    batches.worker.ask_to_stop()
    batches = start_fleet(own_site)
    shop.helper.write_text("SHADE = 1  # As ever.")
    fill(source, 3)
    assert batches.run(source, out, **request)["counts"] == counts(1, 0, 2)
    assert search(batches, out).is_success


@pytest.mark.slow
def test_a_worker_that_loaded_other_code_writes_no_row(shop, own_site, source, out):
    fill(source, 2)
    batches = start_fleet(own_site.start_valkey())
    shop.helper.write_text("SHADE = 22")
    batch = batches.until(batches.start(source, out), lambda now: now["status"] == "paused")
    assert (batch["error"]["code"], manifest(out)["parts"]) == ("model_changed", [])
    batches.worker.ask_to_stop()
    batches.worker.stop(patience=20)
    own_site.worker(batches.api, "colours")
    batches.steer(batch, "resume")
    assert (batches.finished(batch)["counts"], [row["shade"] for row in rows(out)]) == (counts(2), [22, 22])


def test_a_packages_code_is_what_it_imports_wherever_it_lies(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "a_package").mkdir()
    files = {"__init__": "from .net import Net", "net": "from . import layer\nNet = 1", "layer": "", "unused": ""}
    for name, code in files.items():
        (package / f"{name}.py").write_text(code)
    (catalog := tmp_path / "catalog.toml").write_text('[models.siglip-base]\nclass = "a_package:Net"')
    entry = load_catalog(catalog)["siglip-base"]
    assert not entry.is_vouched_for  # By the revision that it inherits.
    before = code_digest(entry)
    (package / "unused.py").write_text("x = 1")
    assert code_digest(entry) == before
    (package / "layer.py").write_text("x = 1")
    assert code_digest(entry) != before


@pytest.mark.parametrize("first_run", [0, 3])
def test_an_input_whose_vector_is_broken_fails_alone(batches, source, out, first_run):
    if fill(source, first_run):
        batches.run(source, out, task="embed")
    expected = fill(source, 3)
    for number, paint in enumerate([NOT_A_NUMBER, TOO_LONG, TOO_LARGE]):
        (source / f"{number}-odd.png").write_bytes(picture(paint))
    assert batches.run(source, out, task="embed")["counts"] == counts(3 - first_run, 3, first_run)
    errors = {row["uri"][-9:]: row["message"] for row in json_lines(out / "errors.jsonl")}
    assert errors["1-odd.png"] == "its vector has 4 numbers, and the output's have 3"
    assert {match["uri"] for match in search(batches, out).json()["matches"]} == set(expected)


def test_a_score_is_a_cosine_whatever_the_lengths(batches, source, out):
    for name, paint in {"long": NOT_UNIT, "red": RED, "blue": BLUE, "black": [0, 0, 0]}.items():
        (source / f"{name}.png").write_bytes(picture(paint))
    batches.run(source, out, task="embed")
    assert [x["score"] for x in search(batches, out).json()["matches"]] == pytest.approx([1, 0.5**0.5, 0, 0])
    scores = [x["score"] for x in search(batches, out, "204 204 204").json()["matches"]]
    assert scores == pytest.approx([1, 0.5**0.5, 0, 0])
