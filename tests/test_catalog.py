"""Catalog files, and the example plug-in."""

import json
from pathlib import Path

import pytest
from PIL import ImageFilter

from framequeue.catalog import load_catalog
from framequeue.schema.errors import SetupError
from framequeue.tasks.routing import Router
from tests.media.making import texture
from tests.support.inputs import encoded, video

EXAMPLE = Path(__file__).parents[1] / "tasks" / "example.toml"


def catalog(tmp_path, content):
    (file := tmp_path / "catalog.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_catalog(file)


def test_the_example_plug_in(site):
    site.values["catalog"] = EXAMPLE
    sharp = texture((256, 256))
    blurred = sharp.filter(ImageFilter.GaussianBlur(6))
    files = {"a.png": encoded(sharp), "b.png": encoded(blurred), "c.mov": video([blurred, sharp, blurred])}
    for name, content in files.items():
        (site.folder / name).write_bytes(content)
    ended = site.command("submit", "sharpness", *(site.folder / name for name in files), "--json")
    a, b, c = (json.loads(line)["result"] for line in ended.stdout.splitlines())
    assert (a["blurry"], b["blurry"]) == ([False], [True])
    assert c["sharpness"] == pytest.approx(a["sharpness"], rel=0.01)
    refused = site.command("submit", "sharpness", site.folder / "a.png", "--param", "blurry_below=-1")
    assert "params.blurry_below" in refused.stderr


def test_a_file_from_notepad_changes_a_built_in_entry(tmp_path):
    entry = catalog(tmp_path, '\ufeff[models.siglip-base]\r\nprecision = "exact"\r\n')["siglip-base"]
    assert entry == load_catalog(None)["siglip-base"].model_copy(update={"precision": "exact", "home": tmp_path})


def test_another_source_drops_the_pinned_revision_and_a_folder_is_relative_to_the_file(tmp_path):
    entry = catalog(tmp_path, '[models.siglip-base]\nsource = "./tuned"')["siglip-base"]
    assert (entry.source, entry.revision) == (str(tmp_path / "tuned"), None)


def test_a_users_entry_can_take_over_a_task(tmp_path):
    models = Router(catalog(tmp_path, '[models.siglip-base]\ndefault_for = ["embed"]')).models()
    assert {x.name: x.default_for for x in models if x.default_for} == {
        "siglip2-base": ["classify"],
        "siglip-base": ["embed"],
        "smolvlm2-500m": ["caption", "score"],
        "seed-llama-8b": ["generate", "tokenize", "detokenize"],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[models.a", "cannot read the catalog"),
        ("[a]\nclass = 'x:Y'", r"\[models.NAME\]"),
        ("[models.a]\nsource = 'x'", "models.a.class: Field required"),
        ("[models.siglip-base]\nbatchsize = 3", "batchsize: unknown field"),
        ("[models.siglip-base]\nprecision = 'int4'", "'auto', 'exact', '8bit' or '4bit'"),
        ("[models.'a b']\nclass = 'x:Y'", "'a b' must be"),
        ("[models.a]\nclass = 'absent:Y'", "cannot import absent:Y"),
        ("[models.a]\nclass = 'json:JSONDecoder'", "must be a framequeue Model"),
        ("[models.a]".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        Router(catalog(tmp_path, content))
