"""Removing a backbone's arithmetic on constants and shapes, which the CUDA provider may leave on the CPU.

Only the batch size varies, so a shape can be a constant with one -1 in it.
"""

from itertools import chain

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from hypermix_fast.engines.onnx.editing import Editor, attributes, reads
from hypermix_fast.engines.onnx.runtime import Runtime


def with_static_shapes(model: ModelProto) -> ModelProto:
    model = _fold_constants(model)
    editor = Editor(model, "static")
    varying = [
        node.output[0]
        for node in model.graph.node
        if node.op_type in ("Reshape", "Expand") and not editor.has_fixed_weights(node)
    ]
    if not varying:
        return model
    shapes = _measure(editor, varying)
    for node in model.graph.node:
        shape = shapes.get(node.output[0])
        if node.op_type == "Reshape" and shape and shape.count(-1) <= 1:
            editor.add("Reshape", node.input[0], shape, output=node.output[0])
        elif node.op_type != "Concat" or not _join_tokens(editor, node, shapes):
            editor.keep(node)
    result = editor.finish()
    for value in result.graph.value_info:
        if value.name in shapes:
            for axis, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=False):
                if size > 0:
                    axis.dim_value = size
    return onnx.shape_inference.infer_shapes(result)


def _fold_constants(model: ModelProto) -> ModelProto:
    """Work out what does not depend on the images. The exporter skips large tensors, such as embeddings."""
    editor, fixed = Editor(model, "folded"), []
    known = {"", *editor.constants}
    for node in model.graph.node:
        if node.input and known.issuperset(reads(node)):
            known.update(node.output)
            fixed.append(node)
        else:
            editor.keep(node)
    if not (names := [name for node in fixed for name in node.output if name]):
        return model
    used = [editor.constants[name] for name in {*chain(*map(reads, fixed))} & editor.constants.keys()]
    graph = helper.make_graph(fixed, "constants", [], [ValueInfoProto(name=name) for name in names], used)
    part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    for name, value in zip(names, Runtime("cpu").open(part.SerializeToString()).run({}, names), strict=True):
        editor.constants[name] = numpy_helper.from_array(value, name)
    return editor.finish()


def _measure(editor: Editor, names: list[str]) -> dict[str, list[int]]:
    """The shapes of these values, with -1 where they differ between two batch sizes."""
    watched = ModelProto()
    watched.CopyFrom(editor.model)
    outputs = [f"{name}.shape" for name in names]
    for name, output in zip(names, outputs, strict=True):
        watched.graph.node.append(helper.make_node("Shape", [name], [output]))
        watched.graph.output.append(helper.make_tensor_value_info(output, TensorProto.INT64, None))
    graph, image = Runtime("cpu").open(watched.SerializeToString()), editor.shapes["images"][1:]
    one, two = (graph.run({"images": np.zeros((count, *image), np.uint8)}, outputs) for count in (1, 2))
    return {name: np.where(a == b, a, -1).tolist() for name, a, b in zip(names, one, two, strict=True)}


def _join_tokens(editor: Editor, concat: NodeProto, shapes: dict[str, list[int]]) -> bool:
    """A ViT expands its class token to the batch, and joins it to the patches. Broadcast it against them."""
    tokens = {
        name: editor.array(source.input[0])
        for name in concat.input
        if name in shapes
        and (source := editor.made_by(name, "Expand"))
        and source.input[0] in editor.constants
        and shapes[name] == [-1, *editor.constants[source.input[0]].dims[1:]]
    }
    others = [name for name in concat.input if name not in tokens]
    if not tokens or not others:
        return False
    axis = attributes(concat)["axis"]
    first = editor.add("Slice", others[0], [0], [1], [axis])
    joined = [
        editor.add("Add", editor.add("Mul", first, tokens[name].dtype.type(0)), tokens[name])
        if name in tokens
        else name
        for name in concat.input
    ]
    editor.add("Concat", *joined, output=concat.output[0], axis=axis)
    return True
