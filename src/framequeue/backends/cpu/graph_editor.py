"""Small edits to an ONNX graph, which the int8 rewrites share."""

from collections import defaultdict
from typing import Any
from uuid import uuid4

import numpy as np
import onnx_ir as ir

from framequeue.backends.base import Array
from framequeue.backends.cpu.rotation import SMALLEST_LAYER

Layers = list[tuple[ir.Node, Array]]  # Products with a constant matrix of [inputs, outputs].


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def weight_of(node: ir.Node | None) -> Array | None:
    """The matrix of a linear layer that is worth quantising; None for any other node."""
    weight = constant_of(node.inputs[1]) if node and node.op_type == "MatMul" else None
    return weight if weight is not None and weight.ndim == 2 and weight.size >= SMALLEST_LAYER else None


class Editor:
    """Adds constants and nodes to a graph, before the node in `self.anchor`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.anchor = graph[0]

    def constant(self, data: Any) -> ir.Value:
        value = ir.val(uuid4().hex, const_value=ir.tensor(np.asarray(data, order="C")))
        self.graph.register_initializer(value)
        return value

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [item if isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(operator, values, attributes, domain=domain)
        node.outputs[0].name = uuid4().hex
        self.graph.insert_before(self.anchor, node)
        return node.outputs[0]

    def linear_layers(self) -> dict[ir.Value, Layers]:
        """By their input: query, key and value share one."""
        layers = defaultdict(list)
        for node in self.graph:
            if (weight := weight_of(node)) is not None and (source := node.inputs[0]) is not None:
                layers[source].append((node, weight))
        return layers
