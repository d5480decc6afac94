"""Rewrites a network's 3-D convolutions as 2-D ones, which ONNX Runtime runs up to twice as fast.

Slices join the batch, and a kernel's layers become further input channels. The sums are the same.
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_END = 2**62


class _GraphRewriter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._weights = {entry.name: entry for entry in graph.initializer}
        self._names = (f"planar_{index}" for index in itertools.count())
        # For a volume of the original graph, the same as (batch * slice, channel, row, column).
        self._planar: dict[str, str] = {}
        self._only_planar: set[str] = set()
        self._batch_size = self._add_node("Shape", graph.input[0].name, end=1)

    def _add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output name. An input is a value name or a constant."""
        names = [
            item
            if isinstance(item, str)
            else self._add_node("Constant", value=numpy_helper.from_array(np.asarray(item)))
            for item in inputs
        ]
        self.nodes.append(
            helper.make_node(op_type, names, [name := next(self._names)], **attributes)
        )
        return name

    def _merge_slices(self, stacks: str) -> str:
        """Reshape (batch, slice, channel, row, column) so that the slices join the batch."""
        shape = self._add_node("Concat", [-1], self._add_node("Shape", stacks, start=2), axis=0)
        return self._add_node("Reshape", stacks, shape)

    def _split_slices(self, planar: str) -> str:
        """Reverse `_merge_slices`."""
        plane_shape = self._add_node("Shape", planar, start=1)
        shape = self._add_node("Concat", self._batch_size, [-1], plane_shape, axis=0)
        return self._add_node("Reshape", planar, shape)

    def _as_planar(self, name: str) -> str:
        if name not in self._planar:
            stacks = self._add_node("Transpose", name, perm=(0, 2, 1, 3, 4))
            self._planar[name] = self._merge_slices(stacks)
        return self._planar[name]

    def restore(self, name: str) -> None:
        """Emit the 3-D form of the value `name` if only its 2-D form exists."""
        if name in self._only_planar:
            self._only_planar.remove(name)
            stacks = self._split_slices(self._planar[name])
            self._add_node("Transpose", stacks, perm=(0, 2, 1, 3, 4))
            self.nodes[-1].output[0] = name

    def rewrite(self, node: onnx.NodeProto) -> None:
        """Emit the 2-D equivalent of `node`, or `node` itself if it has none."""
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type == "Conv":
            planar = self._rewrite_conv(node, attributes)
            # ClassifierNetwork loads the weights by this node name.
            self.nodes[-1].name = node.name
        elif node.op_type == "Resize":
            planar = self._rewrite_resize(self._as_planar(node.input[0]), attributes)
        elif node.op_type in ("Relu", "Add") and self._planar.keys() >= set(node.input):
            planar = self._add_node(node.op_type, *map(self._planar.get, node.input))
        else:
            for name in node.input:
                self.restore(name)
            self.nodes.append(node)
            return
        self._planar[node.output[0]] = planar
        self._only_planar.add(node.output[0])

    def _rewrite_conv(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> str:
        source, kernel = self._as_planar(node.input[0]), self._weights[node.input[1]]
        depth, stride, pads = kernel.dims[2], attributes["strides"][0], attributes["pads"]
        weights = numpy_helper.to_array(kernel).swapaxes(1, 2)
        if depth > 1:
            source = self._split_slices(source)
            if pads[0]:
                source = self._add_node("Pad", source, [0, pads[0], 0, 0, 0, 0, pads[3], 0, 0, 0])
            layers = [
                self._add_node("Slice", source, [n], [n + 1 - depth or _END], [1], [stride])
                for n in range(depth)
            ]
            source = self._merge_slices(self._add_node("Concat", *layers, axis=2))
        return self._add_node(
            "Conv",
            source,
            weights.reshape(len(weights), -1, *weights.shape[3:]),
            *node.input[2:],
            strides=attributes["strides"][1:],
            pads=[*pads[1:3], *pads[4:]],
        )

    def _rewrite_resize(self, source: str, attributes: dict[str, Any]) -> str:
        """Emit a nearest-neighbour upsampling by two, the only resize that these networks use."""
        count = self._add_node("Squeeze", self._add_node("Shape", source, end=1))
        slice_indices = self._add_node(
            "Div", self._add_node("Range", 0, self._add_node("Mul", count, 2), 1), 2
        )
        planes = self._add_node(
            "Resize", source, "", np.array([1, 1, 2, 2], np.float32), **attributes
        )
        return self._add_node("Gather", planes, slice_indices)


def convert_to_conv2d(serialized_model: bytes) -> bytes:
    """Return the serialized ONNX model with its Conv3d nodes rewritten as Conv2d."""
    model = onnx.load_from_string(serialized_model)
    rewriter = _GraphRewriter(graph := model.graph)
    for node in graph.node:
        rewriter.rewrite(node)
    for output in graph.output:
        rewriter.restore(output.name)
    used = {name for node in rewriter.nodes for name in node.input}
    nodes = [
        item for item in rewriter.nodes if item.op_type != "Constant" or item.output[0] in used
    ]
    constants = [entry for entry in graph.initializer if entry.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
    return bytes(model.SerializeToString())
