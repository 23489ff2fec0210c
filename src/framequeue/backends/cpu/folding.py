"""Rotates the residual stream of a pre-norm transformer, at the cost of one product at each end.

Each layer norm's gain and shift move into the weights after it, and one orthogonal matrix moves into all the weights
that read or write the stream. The results stay the same. But a normed token is then near Gaussian with unit variance,
whatever the input, so one fixed scale can quantise it.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from framequeue.backends.base import Array
from framequeue.backends.cpu.graph_editor import Editor, constant_of, weight_of


@dataclass
class Linear:
    product: ir.Node
    weight: Array
    bias: Array
    result: ir.Value


@dataclass
class Block:
    """`addition` is the norm's input plus the writer's result. Only the readers use the norm's result."""

    norm: ir.Node
    gain: Array
    shift: Array
    readers: list[Linear]
    writer: Linear
    addition: ir.Node


@dataclass
class Folded:
    normed: list[ir.Value] = field(default_factory=list)  # The tokens that a fixed scale suits, in the graph's order.
    streams: list[ir.Value] = field(default_factory=list)  # What is rotated, or rotated back, at run time.


def fold_rotation(model: ir.Model) -> Folded:
    """Leaves alone whatever is not a pre-norm block."""
    edit, folded = Editor(model.graph), Folded()
    rotated: dict[ir.Value, ir.Value] = {}
    for block in [block for node in model.graph if (block := _block_at(node))]:
        _rotate_heads(block)
        rotation, plain = _rotation(len(block.gain)), _input(block.norm)
        edit.anchor = block.norm
        if (stream := rotated.get(plain)) is None:
            folded.streams.append(plain)
            stream = edit("MatMul", plain, rotation)
        epsilon = block.norm.attributes.get_float("epsilon", 1e-5)
        folded.normed.append(normed := edit("LayerNormalization", stream, np.ones_like(block.gain), epsilon=epsilon))
        for reader in block.readers:
            product = edit("MatMul", normed, rotation.T @ (block.gain[:, None] * reader.weight))
            _replace(reader.result, edit("Add", product, reader.bias + block.shift @ reader.weight))

        edit.anchor, writer = block.addition, block.writer
        product = edit("MatMul", _input(writer.product), writer.weight @ rotation)
        folded.streams.append(stream := edit("Add", stream, edit("Add", product, writer.bias @ rotation)))
        # This stays in the graph only where something other than the next block reads the stream.
        _replace(block.addition.outputs[0], plain := edit("MatMul", stream, rotation.T))
        rotated[plain] = stream
    RemoveUnusedNodesPass()(model)
    model.graph.sort()
    return folded


@cache
def _rotation(width: int) -> Array:
    """A random orthogonal matrix that keeps the all-ones vector, so that a token keeps its mean and variance."""
    columns = np.random.default_rng(0).normal(size=(2, width, width))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    return np.asarray(first @ second.T, np.float32)


def _input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _replace(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _sole_user(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _linear(product: ir.Node | None) -> Linear | None:
    if product is None or (weight := weight_of(product)) is None:
        return None
    after = _sole_user(product.outputs[0])
    if after and after.op_type == "Add":
        bias = constant_of(after.inputs[1])
        if bias is not None and bias.shape == weight.shape[1:]:
            return Linear(product, weight, bias, after.outputs[0])
    return Linear(product, weight, np.zeros_like(weight[0]), product.outputs[0])


def _linear_that_gives(value: ir.Value | None) -> Linear | None:
    node = value.producer() if value else None
    found = _linear(_input(node).producer() if node and node.op_type == "Add" else node)
    return found if found and found.result is value else None


def _block_at(norm: ir.Node) -> Block | None:
    if norm.op_type != "LayerNormalization" or norm.attributes.get_int("axis", -1) != -1 or len(norm.inputs) != 3:
        return None
    stream, gain, shift = _input(norm), constant_of(norm.inputs[1]), constant_of(norm.inputs[2])
    users = norm.outputs[0].consumers()
    readers = [reader for user in users if (reader := _linear(user))]
    if gain is None or shift is None or len(readers) != len(users) or norm.outputs[0].is_graph_output():
        return None
    for addition in (user for user in stream.consumers() if user.op_type == "Add"):
        writer = _linear_that_gives(addition.inputs[addition.inputs[0] is stream])
        if writer and len(writer.bias) == len(gain):
            return Block(norm, gain, shift, readers, writer, addition)
    return None


def _before_reshaping(value: ir.Value) -> ir.Value:
    """Goes back through steps that nothing else uses, and that keep each run of the last axis together."""
    while (node := value.producer()) and _sole_user(value):
        order = node.attributes.get_ints("perm", (0, 0))
        if node.op_type != "Reshape" and (node.op_type != "Transpose" or order[-1] != len(order) - 1):
            break
        value = _input(node)
    return value


def _rotate_heads(block: Block) -> None:
    """Spreads the outlying channels of each head's values, and undoes that in the output layer."""
    attended = _before_reshaping(_input(block.writer.product))
    attention = attended.producer()
    if not attention or attention.op_type != "Attention" or not _sole_user(attended) or attended.shape is None:
        return
    values, width, writer = _before_reshaping(_input(attention, 2)), attended.shape[-1], block.writer
    for reader in block.readers:
        if reader.result is values and _sole_user(values) and isinstance(width, int):
            rotation = _rotation(width)
            reader.weight = (reader.weight.reshape(-1, width) @ rotation).reshape(reader.weight.shape)
            reader.bias = (reader.bias.reshape(-1, width) @ rotation).ravel()
            writer.weight = (rotation.T @ writer.weight.reshape(-1, width, len(writer.bias))).reshape(
                writer.weight.shape
            )
