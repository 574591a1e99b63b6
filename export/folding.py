"""Folding the batch norms that the exporter leaves: after a max pool, or on weights that are used twice."""

import numpy as np
from onnx import ModelProto, NodeProto

from hypermix_fast.export.editing import Editor, attributes


def fold_batch_norms(model: ModelProto) -> ModelProto:
    editor = Editor(model, "folded")
    for node in model.graph.node:
        if not (node.op_type == "BatchNormalization" and _fold(editor, node)):
            editor.keep(node)
    return editor.finish()


def _fold(editor: Editor, norm: NodeProto) -> bool:
    source = editor.producers.get(norm.input[0])
    pool = source if source and source.op_type == "MaxPool" else None
    conv = editor.producers.get(pool.input[0]) if pool else source
    if not conv or conv.op_type != "Conv" or not all(map(editor.has_fixed_weights, (conv, norm))):
        return False
    if any(len(editor.readers[node.output[0]]) > 1 for node in (conv, pool) if node):
        return False
    gain, shift, mean, variance = map(editor.array, norm.input[1:])
    gain = gain / np.sqrt(variance + np.float32(attributes(norm).get("epsilon", 1e-5)))
    # A maximum commutes with a positive gain only, so a negative one leaves its sign behind the pool.
    signs = np.where(gain < 0, np.float32(-1 if pool else 1), np.float32(1))
    weight = editor.array(conv.input[1])
    per_filter = (-1, *[1] * (weight.ndim - 1))
    bias = signs * (shift + gain * (editor.bias(conv) - mean))
    steps = [("Conv", [weight * (signs * gain).reshape(per_filter), bias], attributes(conv))]
    if pool:
        steps.append(("MaxPool", [], attributes(pool)))
    if (signs < 0).any():
        steps.append(("Conv", [signs.reshape(per_filter)], {"group": len(signs)}))
    value = conv.input[0]
    for count, (op, constants, settings) in enumerate(steps, 1):
        value = editor.add(op, value, *constants, output=norm.output[0] * (count == len(steps)), **settings)
    return True
