"""What counts as the same graph, and as the same weights."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from framequeue.backends.graph_digest import graph_digest
from framequeue.models.weights import checkpoint_key

ROWS = np.random.default_rng(0).random((2, 3, 8), np.float32)


class Net(torch.nn.Module):
    """No edit to `finish` below changes its answer to `ROWS`."""

    def __init__(self, finish=lambda x, y: x.clamp(max=99)):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.finish = torch.nn.TransformerEncoderLayer(8, 2, 16).eval(), finish

    def forward(self, rows):
        return self.finish(self.layer(rows).transpose(1, 2), rows.transpose(1, 2))


def test_every_edit_shows():
    edits = [
        lambda x, y: x.clamp(max=99),
        lambda x, y: x.clamp(max=98),
        lambda x, y: x.clamp(min=-99),
        lambda x, y: x.minimum(torch.tensor(99)),
        lambda x, y: x.minimum(torch.tensor(98)),
        lambda x, y: x.minimum(torch.tensor(98, dtype=torch.bfloat16)),
        lambda x, y: x.where(x < 99, y),
        lambda x, y: x.where(y < 99, y),
        lambda x, y: (x.clamp(max=99), x)[1],
    ]
    with torch.no_grad():
        assert len({Net(edit)(torch.tensor(ROWS)).numpy().tobytes() for edit in edits}) == 1
    assert len({graph_digest(Net(edit), ROWS) for edit in edits}) == len(edits)


def test_computed_numbers_play_no_part():
    assert graph_digest(Net(), ROWS) == graph_digest(Net(), ROWS + 1)


def test_another_process_agrees_and_loads_no_compiler():
    code = f"from {__name__} import *; print(graph_digest(Net(), ROWS), 'torch._dynamo' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == [graph_digest(Net(), ROWS), "False"]


@pytest.fixture
def weights(tmp_path):
    (folder := tmp_path / "weights").mkdir()
    (folder / "model.safetensors").write_bytes(b"1234")
    return folder


def test_weights_are_known_by_their_content(weights, tmp_path):
    key, copy = checkpoint_key(weights, tmp_path), shutil.copytree(weights, tmp_path / "copy")
    os.utime(file := copy / "model.safetensors", (1, 1))
    assert checkpoint_key(copy, tmp_path) == key
    (other := copy / "other").write_bytes(b"4321")
    while other.stat().st_ctime_ns == file.stat().st_ctime_ns:
        other.touch()
    os.utime(other.rename(file), (1, 1))
    assert checkpoint_key(copy, tmp_path) != key


def test_a_second_start_does_not_read_the_weights(weights, tmp_path, monkeypatch):
    key = checkpoint_key(weights, tmp_path)
    monkeypatch.delattr("hashlib.file_digest")
    assert checkpoint_key(weights, tmp_path) == key
