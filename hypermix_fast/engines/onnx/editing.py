"""Rewriting an ONNX graph, node by node. Only code that writes graphs imports this, as it needs onnx."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.onnx.runtime import Runtime

DOMAIN = "com.microsoft"  # ONNX Runtime's own ops.
_BATCH = 8


class Editor:
    """Reads `model`, and builds a new model from the nodes given to `keep` and `add`."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self.model, self.prefix = model, prefix
        graph = model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.shapes = {
            value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self.producers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.nodes: list[NodeProto] = []
        self._made: dict[object, str] = {}

    def array(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self.constants[name])

    def made_by(self, name: str, op: str) -> NodeProto | None:
        """The node that computes a value, if it is of this type."""
        node = self.producers.get(name)
        return node if node and node.op_type == op else None

    def has_fixed_weights(self, node: NodeProto) -> bool:
        """Whether every input but the first is a constant."""
        return all(name in self.constants for name in node.input[1:] if name)

    def bias(self, conv: NodeProto) -> NDArray[Any]:
        name = conv.input[2] if len(conv.input) > 2 else ""
        return self.array(name) if name else np.zeros(self.constants[conv.input[1]].dims[0], np.float32)

    def linear(self, name: str) -> tuple[str, NDArray[Any], NDArray[Any]] | None:
        """If a value is `x @ weight + bias` with constant weights: the name of x, the weight and the bias."""
        bias = None
        if (add := self.made_by(name, "Add")) and self.has_fixed_weights(add):
            name, bias = add.input[0], self.array(add.input[1])
        if not (node := self.made_by(name, "MatMul")) or not self.has_fixed_weights(node):
            return None
        weight = self.array(node.input[1])
        bias = np.zeros(weight.shape[-1], weight.dtype) if bias is None else bias
        return (node.input[0], weight, bias) if weight.shape[1:] == bias.shape and bias.ndim == 1 else None

    def gelu(self, name: str) -> str | None:
        """If a value is the exact GELU of x, as torch writes it, the name of x."""
        node = self.made_by(name, "Mul")
        source, value = node.input if node else ("", "")
        for op, number in (("Mul", 0.5), ("Add", 1), ("Erf", None), ("Div", 2**0.5)):
            if not (node := self.made_by(value, op)):
                return None
            numbers = [self.array(end) for end in node.input if end in self.constants]
            if number and not (numbers and np.allclose(numbers[0], number)):
                return None
            value = node.input[node.input[0] in self.constants]
        return source if value == source else None

    def constant(self, value: Any) -> str:
        """Equal constants are stored once, whichever nodes use them."""
        tensor = numpy_helper.from_array(np.asarray(value))
        key = (tensor.data_type, *tensor.dims, tensor.raw_data)
        if key not in self._made:
            tensor.name = self._made[key] = f"{self.prefix}_constant_{len(self._made)}"
            self.constants[tensor.name] = tensor
        return self._made[key]

    def add(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node, and return its result's name. An input is a value's name, or an array."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{self.prefix}_{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output or name], name, **attributes))
        return output or name

    def keep(self, node: NodeProto) -> None:
        self.nodes.append(node)

    def finish(self) -> ModelProto:
        """The new model, without the nodes and constants that no output needs."""
        old = self.model.graph
        needed, nodes = {value.name for value in old.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(reads(node))
                nodes.append(node)
        constants = [tensor for name, tensor in self.constants.items() if name in needed]
        known = [value for value in old.value_info if value.name in needed]
        graph = helper.make_graph(nodes[::-1], old.name, old.input, old.output, constants, value_info=known)
        opsets = [opset for opset in self.model.opset_import if opset.domain != DOMAIN]
        opsets += [helper.make_opsetid(DOMAIN, 1)] * any(node.domain == DOMAIN for node in nodes)
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)


def reads(node: NodeProto) -> Iterable[str]:
    """A node's inputs, and those of the nodes in its branches."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def cut(model: ModelProto, name: str, inputs: dict[str, str], outputs: dict[str, str]) -> ModelProto:
    """The part of a model between these values, which get the names that they map to."""
    part = onnx.utils.Extractor(model).extract_model(list(inputs), list(outputs))
    graph, names = part.graph, inputs | outputs
    graph.name, part.producer_name = name, ""
    inner = [value for value in graph.value_info if value.name not in names]
    del graph.value_info[:]
    graph.value_info.extend(inner)
    for value in (*graph.input, *graph.output):
        value.name = names[value.name]
    for node in graph.node:
        for ends in (node.input, node.output):
            ends[:] = [names.get(end, end) for end in ends]
    return part


def name_axes(model: ModelProto, axes: dict[str, Sequence[str]]) -> None:
    """Give the leading axes of inputs and outputs their names, in place of the tracer's symbols."""
    for value in (*model.graph.input, *model.graph.output):
        for axis, name in zip(value.type.tensor_type.shape.dim, axes[value.name], strict=False):
            axis.dim_param = name
    for value in model.graph.value_info:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.Clear()


def watch(
    model: ModelProto, names: list[str], images: Pixels, advance: Callable[[int], None]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Run a backbone on the CPU, and yield these inner values for each batch of images."""
    watched, outputs = ModelProto(), {value.name for value in model.graph.output}
    watched.CopyFrom(model)
    watched.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in outputs)
    graph = Runtime("cpu").open(watched.SerializeToString())
    for batch in np.array_split(images, max(1, len(images) // _BATCH)):
        yield from zip(names, graph.run({"images": batch}, names), strict=True)
        advance(len(batch))
