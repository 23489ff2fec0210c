"""Which defaults a batch takes, when they have changed since its output was begun."""

from typing import ClassVar

import pytest

from framequeue.catalog import Entry
from framequeue.models import Model, Params
from framequeue.schema.batch import BatchRequest
from framequeue.schema.media import Sampling
from framequeue.tasks.batches import find_recipe
from framequeue.tasks.routing import Router


class WithNewParameter(Params):
    earlier_defaults: ClassVar = {**Params.earlier_defaults, "length": "long"}

    length: str = "short"


class WithOwnDefault(Params):
    sampling: Sampling = "keyframes"


class Changed(Model):
    tasks: ClassVar = {"new": WithNewParameter, "own": WithOwnDefault}


def recipe_of(task, given, begun=None):
    router = Router({"m": Entry.model_validate({"name": "m", "class": f"{__name__}:Changed", "home": "."})})
    return find_recipe(router, BatchRequest(source="", out="", task=task, params=given), begun)[0]


def written_earlier(task, **params):
    return recipe_of(task, {}).model_copy(update={"params": params, "defaults": {}})


@pytest.mark.parametrize(
    ("stored", "given", "length", "differences"),
    [
        ("exact", {}, "long", []),
        ("exact", {"length": "long"}, "long", []),
        ("exact", {"length": "short"}, "short", ["params.length 'long', not 'short'"]),
        ("keyframes", {"sampling": "keyframes"}, "long", []),
        ("keyframes", {}, "long", ["params.sampling 'keyframes', not 'exact'"]),
    ],
)
def test_an_output_too_old_to_know_a_parameter(stored, given, length, differences):
    old = written_earlier("new", sampling=stored)
    for _ in range(2):
        wanted = recipe_of("new", given, old)
        assert (wanted.params["length"], old.differences(wanted, given)) == (length, differences)
        old = old.continued_by(wanted)


def test_a_new_output_keeps_the_new_defaults():
    new = recipe_of("new", {})
    assert (new.params["sampling"], new.params["length"]) == ("auto", "short")
    assert recipe_of("new", {}, new) == new


def test_a_plug_ins_own_default_has_not_changed():
    old = written_earlier("own", sampling="keyframes")
    assert old.differences(recipe_of("own", {}, old), {}) == []
