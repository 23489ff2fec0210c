"""Folding changes no result, whatever the graph's shape, and lets a fixed scale hold an encoder's outlying channels."""

import numpy as np
import onnx_ir
import onnxruntime
import pytest
import torch
from torch import nn

from framequeue.backends.agreement import agreement
from framequeue.backends.cpu.engines import ENGINES, EXPORTED, GRAPH, eager, export, trace_rows
from framequeue.backends.cpu.folding import fold_rotation

pytestmark = pytest.mark.computing

WIDTH, HEADS = 144, 2
SAMPLES = np.random.default_rng(0).normal(0.5, size=(5, 24, WIDTH)).astype(np.float32)
SAMPLES[..., ::50] *= 12


class Layer(nn.Module):
    def __init__(self, bias=True, post_norm=False, adds_normed=False):
        super().__init__()
        self.post_norm, self.adds_normed = post_norm, adds_normed
        self.first, self.second = nn.LayerNorm(WIDTH, eps=0.1), nn.LayerNorm(WIDTH)
        for parameter in (*self.first.parameters(), *self.second.parameters()):
            nn.init.uniform_(parameter, 0.5, 3)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 272, bias), nn.GELU(), nn.Linear(272, WIDTH, bias))

    def attend(self, tokens):
        heads = (x(tokens).unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (self.query, self.key, self.value))
        return self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def forward(self, stream):
        if self.post_norm:
            stream = self.first(stream + self.attend(stream))
            return self.second(stream + self.mlp(stream))
        stream = stream + self.attend(self.first(stream))
        normed = self.second(stream)
        return self.mlp(normed) + (normed if self.adds_normed else stream)


class Encoder(nn.Module):
    def __init__(self, taps=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.taps, self.layers = taps, nn.ModuleList(Layer(**options) for _ in range(3))

    def forward(self, stream):
        states = [stream := layer(stream) for layer in self.layers]
        return torch.cat(states, 1) if self.taps else stream


def in_floats(graph):
    """Runs each operation as it is written, with no int8 kernel."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options).run(None, {"stream": SAMPLES})[0]


@pytest.mark.parametrize(
    ("options", "norms", "rotations"),
    [
        ({}, 6, 2),
        ({"bias": False}, 6, 2),
        ({"taps": True}, 6, 4),
        ({"adds_normed": True}, 3, 6),
        ({"post_norm": True}, 0, 0),
    ],
)
def test_results_stay_the_same(tmp_path, options, norms, rotations):
    module = Encoder(**options).eval()
    export(lambda: trace_rows(module, SAMPLES), tmp_path)
    model = onnx_ir.load(tmp_path / GRAPH)
    before = sum(node.op_type == "MatMul" for node in model.graph)
    folded = fold_rotation(model)
    added = sum(node.op_type == "MatMul" for node in model.graph) - before
    assert (len(folded.normed), added) == (norms, rotations)

    onnx_ir.save(model, tmp_path / "folded.onnx", external_data="folded")
    np.testing.assert_allclose(in_floats(tmp_path / "folded.onnx"), eager(module, 1)(SAMPLES), atol=1e-3)


@pytest.mark.parametrize("name", ["openvino-int8", "openvino-int8-bf16"])
def test_a_fixed_scale_holds_outlying_channels(tmp_path, name):
    module, engine = Encoder().eval(), ENGINES[name]
    export(lambda: trace_rows(module, SAMPLES), tmp_path / EXPORTED)
    graph = onnx_ir.load(engine.graph(tmp_path)).graph
    assert sum(node.op_type == "QuantizeLinear" for node in graph) == 4

    runs = [in_floats(engine.graph(tmp_path))]
    if engine.suits_machine():  # Without VNNI its int8 sums overflow.
        runs.append(engine.open(tmp_path, 2)(SAMPLES))
    for results in runs:
        # What the layers add is compared, since the input that passes through them would hide their errors.
        assert agreement(results - SAMPLES, eager(module, 1)(SAMPLES) - SAMPLES).min() > 0.999
