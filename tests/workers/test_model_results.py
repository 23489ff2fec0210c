"""A result that would spoil whatever reads it fails its own job, and no other."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import orjson
import pytest

from framequeue.catalog import Entry
from framequeue.models import Model, Params
from framequeue.settings import Settings
from framequeue.workers.messages import Work
from framequeue.workers.model_process import ModelProcess


@dataclass
class Box:
    left: float


RESULTS = {
    "sound": {"embeddings": np.ones((1, 3), np.float32), "note": None, "text": "null NaN"},
    "result.embeddings[1][2]": {"embeddings": [np.ones(3), np.array([0, 1, np.nan], np.float32)]},
    "result.embeddings[0][1]": {"embeddings": np.array([[0, 0, np.inf, 0, 0, 0]], np.float16)[:, ::2]},
    "result.labels[0].score": {"labels": [{"peak": None, "score": np.float32("-inf")}]},
    "result.sharpness": {"sharpness": float("nan")},
    "result.boxes[0].left": {"boxes": (Box(float("inf")),)},
    "the shape [2], and not [3]": {"embeddings": [[0.6, 0.8]]},
}


class Canned(Model):
    tasks: ClassVar = {"embed": Params}

    def load(self, backend):
        self.facts["embedding_size"] = 3

    def run(self, batch):
        return [RESULTS[request.inputs[0]] for request in batch]


@pytest.mark.parametrize("fault", list(RESULTS)[1:])
def test_a_bad_number_or_length_fails_alone_and_is_named(tmp_path, fault):
    host = ModelProcess(lambda step: None)
    entry = Entry.model_validate({"name": "canned", "class": f"{__name__}:Canned", "home": tmp_path})
    host.load([], entry, Settings(cache=tmp_path))
    answers = host.run([], [], {key: Work("embed", Params(), [text]) for key, text in enumerate([fault, "sound"])})
    assert answers[0].code == "model_error" and answers[0].message.endswith(fault)
    assert orjson.loads(answers[1]) == {"embeddings": [[1, 1, 1]], "note": None, "text": "null NaN"}
