"""Rewrites the linear layers of an ONNX graph in int8. Neither scheme needs calibration data."""

import math

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from framequeue.backends.base import Array
from framequeue.backends.cpu.folding import Folded, fold_rotation
from framequeue.backends.cpu.graph_editor import Editor, Layers, constant_of
from framequeue.backends.cpu.rotation import TINY, hadamard, rotated_weights

ROTATION_WIDTH = 32
ZERO = np.uint8(128)
GAUSSIAN_CLIP = 4.2  # In standard deviations: about where clipping begins to lose less than coarser steps would.
FLOAT_NORMS = 2  # The first layer's, which in SigLIP 2 lose several times as much to a fixed scale as all the others.


def _balance(edit: Editor, source: ir.Value, layers: Layers) -> Array:
    """Even out channels between a layer norm and the weights after it; give the factor for those weights."""
    norm = source.producer()
    unchanged = np.ones((len(layers[0][1]), 1), np.float32)
    if norm is None or norm.op_type != "LayerNormalization" or len(norm.inputs) != 3:
        return unchanged
    gain, shift = constant_of(norm.inputs[1]), constant_of(norm.inputs[2])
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
    edit = Editor(model.graph)
    model.graph.opset_imports["com.microsoft"] = 1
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
        levels = edit("QuantizeLinear", tokens, scale, edit("Expand", ZERO, edit("Shape", scale)), axis=0)
        scale_column = edit("Unsqueeze", scale, [1])
        leading_shape = edit("Shape", source, end=-1)

        for node, weight in layers:
            weights, scales = (x.t().numpy() for x in rotated_weights(torch.from_numpy(weight * balance).T, rotation))
            product = edit("MatMulIntegerToFloat", levels, weights, np.float32(1), scales, ZERO, domain="com.microsoft")
            shape = edit("Concat", leading_shape, [weight.shape[1]], axis=0)
            replacements.append((node.outputs[0], edit("Reshape", edit("Mul", product, scale_column), shape)))
    for old, new in replacements:
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(model)


def quantize_in_groups(model: ir.Model, group: int, *, fold: bool) -> None:
    """For OpenVINO: a scale a group for each input, but a fixed one for the tokens that folding makes Gaussian."""
    folded = fold_rotation(model) if fold else Folded()
    edit = Editor(model.graph)
    in_float = {*folded.streams, *folded.normed[:FLOAT_NORMS]}
    for source, layers in edit.linear_layers().items():
        edit.anchor = layers[0][0]
        if source in in_float:
            continue
        if source in folded.normed:
            _with_fixed_scale(edit, source, layers)
        else:
            _in_groups(edit, source, layers, group)
    RemoveUnusedNodesPass()(model)


def _with_fixed_scale(edit: Editor, source: ir.Value, layers: Layers) -> None:
    step = np.float32(GAUSSIAN_CLIP / 127)
    tokens = edit("DequantizeLinear", edit("QuantizeLinear", source, step, ZERO), step, ZERO)
    for node, weight in layers:
        scale = np.abs(weight).max(axis=0) / 127 + TINY
        node.replace_input_with(0, tokens)
        node.replace_input_with(1, edit("DequantizeLinear", np.rint(weight / scale).astype(np.int8), scale, axis=1))


def _in_groups(edit: Editor, source: ir.Value, layers: Layers, group: int) -> None:
    """Only the weights: OpenVINO quantises their inputs itself, in groups that must divide their width."""
    for node, weight in layers:
        if missing := -len(weight) % group:
            weight = np.pad(weight, ((0, missing), (0, 0)))
            node.replace_input_with(0, edit("Pad", source, [0, missing], np.float32(0), [-1]))
        low, high = np.minimum(weight.min(axis=0), 0), np.maximum(weight.max(axis=0), 0)
        scale = (high - low) / 255 + TINY
        zero = np.rint(-low / scale)
        levels = np.clip(np.rint(weight / scale) + zero, 0, 255).astype(np.uint8)
        node.replace_input_with(1, edit("DequantizeLinear", levels, scale, zero.astype(np.uint8), axis=1))
