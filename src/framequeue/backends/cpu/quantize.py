"""Rewrites the linear layers of an ONNX graph in int8. Neither scheme needs calibration data."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from framequeue.backends.base import Array
from framequeue.backends.cpu.rotation import SMALLEST_LAYER, TINY, hadamard, rotated_weights

ROTATION_WIDTH = 32


class _Editor:
    """Adds constants and nodes to a graph, before the node in `self.anchor`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.anchor = graph[0]
        self._names = (f"int8_{number}" for number in itertools.count())

    def constant(self, data: Any) -> ir.Value:
        value = ir.val(next(self._names), const_value=ir.tensor(np.asarray(data, order="C")))
        self.graph.register_initializer(value)
        return value

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [item if isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(operator, values, attributes, domain=domain)
        node.outputs[0].name = next(self._names)
        self.graph.insert_before(self.anchor, node)
        return node.outputs[0]

    def linear_layers(self) -> dict[ir.Value, list[tuple[ir.Node, Array]]]:
        """Products with a constant matrix, by their input: query, key and value share one."""
        layers = defaultdict(list)
        for node in self.graph:
            if node.op_type == "MatMul" and (source := node.inputs[0]) is not None:
                weight = _constant(node.inputs[1])
                if weight is not None and weight.ndim == 2 and weight.size >= SMALLEST_LAYER:
                    layers[source].append((node, weight))
        return layers


def _constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _balance(edit: _Editor, source: ir.Value, layers: list[tuple[ir.Node, Array]]) -> Array:
    """Even out channels between a layer norm and the weights after it; give the factor for those weights."""
    norm = source.producer()
    unchanged = np.ones((len(layers[0][1]), 1), np.float32)
    if norm is None or norm.op_type != "LayerNormalization" or len(norm.inputs) != 3:
        return unchanged
    gain, shift = _constant(norm.inputs[1]), _constant(norm.inputs[2])
    if gain is None or shift is None or gain.ndim != 1:
        return unchanged
    if len(source.uses()) != len(layers) or source.is_graph_output():
        return unchanged
    weight_energy = sum(np.square(weight).sum(axis=1) for _, weight in layers)
    factor: Array = ((weight_energy + 1e-12) / (gain**2 + shift**2 + 1e-6)) ** 0.25
    norm.replace_input_with(1, edit.constant(gain * factor))
    norm.replace_input_with(2, edit.constant(shift * factor))
    return 1 / factor[:, None]


def quantize_per_token(model: ir.Model) -> None:
    """For ONNX Runtime: int8 products with a scale for each token, so batch-mates cannot affect each other."""
    edit = _Editor(model.graph)
    model.graph.opset_imports["com.microsoft"] = 1
    zero = np.uint8(128)
    replacements = []
    for source, layers in edit.linear_layers().items():
        edit.anchor = layers[0][0]
        width = len(layers[0][1])
        rotation = hadamard(math.gcd(ROTATION_WIDTH, width))
        balance = _balance(edit, source, layers)

        blocks = edit("MatMul", edit("Reshape", source, [-1, len(rotation)]), rotation.numpy())
        tokens = edit("Reshape", blocks, [-1, width])
        highest, lowest = (edit(reduce, tokens, [1], keepdims=0) for reduce in ("ReduceMax", "ReduceMin"))
        scale = edit("Div", edit("Max", highest, edit("Neg", lowest), np.float32(TINY)), np.float32(127))
        levels = edit("QuantizeLinear", tokens, scale, edit("Expand", zero, edit("Shape", scale)), axis=0)
        scale_column = edit("Unsqueeze", scale, [1])
        leading_shape = edit("Shape", source, end=-1)

        for node, weight in layers:
            weights, scales = (x.t().numpy() for x in rotated_weights(torch.from_numpy(weight * balance).T, rotation))
            product = edit("MatMulIntegerToFloat", levels, weights, np.float32(1), scales, zero, domain="com.microsoft")
            shape = edit("Concat", leading_shape, [weight.shape[1]], axis=0)
            replacements.append((node.outputs[0], edit("Reshape", edit("Mul", product, scale_column), shape)))
    for old, new in replacements:
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(model)


def quantize_weights(model: ir.Model, group: int) -> None:
    """For OpenVINO: int8 weights. It quantises activations itself, in groups that must divide their width."""
    edit = _Editor(model.graph)
    for source, layers in edit.linear_layers().items():
        for node, weight in layers:
            edit.anchor = node
            if missing := -len(weight) % group:
                weight = np.pad(weight, ((0, missing), (0, 0)))
                node.replace_input_with(0, edit("Pad", source, [0, missing], np.float32(0), [-1]))
            low, high = np.minimum(weight.min(axis=0), 0), np.maximum(weight.max(axis=0), 0)
            scale = (high - low) / 255 + TINY
            zero = np.rint(-low / scale)
            levels = np.clip(np.rint(weight / scale) + zero, 0, 255).astype(np.uint8)
            node.replace_input_with(1, edit("DequantizeLinear", levels, scale, zero.astype(np.uint8), axis=1))
    RemoveUnusedNodesPass()(model)
