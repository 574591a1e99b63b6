"""Speeding up a traced backbone without changing what it computes."""

import copy

import numpy as np
from onnx import ModelProto, NodeProto

from hypermix_fast.engines.onnx.editing import Editor, attributes


def simplify(model: ModelProto) -> ModelProto:
    model = _without_empty_masks(model)
    editor = Editor(model, "simple")
    rules = {"BatchNormalization": _fold_batch_norm, "Sub": _widen_colours, "Div": _widen_colours}
    rules["Mul"] = _fold_scale
    for node in model.graph.node:
        if node.op_type not in rules or not rules[node.op_type](editor, node):
            editor.keep(node)
    return editor.finish()


def with_fusable_gelu(model: ModelProto) -> ModelProto:
    """ONNX Runtime makes GELU's five ops into one only if the halving comes last. torch does it earlier."""
    editor = Editor(model, "gelu")
    for node in model.graph.node:
        if source := editor.gelu(node.output[0]):
            halving = editor.producers[node.input[1]].input
            gate, half = sorted(halving, key=lambda name: name in editor.constants)
            editor.add("Mul", editor.add("Mul", source, gate), half, output=node.output[0])
        else:
            editor.keep(node)
    return editor.finish()


def _without_empty_masks(model: ModelProto) -> ModelProto:
    """While it is traced, transformers adds an attention mask that hides nothing. Drop it and its guard."""
    editor = Editor(model, "unmasked")
    same: dict[str, str] = {}
    for node in model.graph.node:
        softmax = editor.made_by(node.input[2], "Softmax") if node.op_type == "Where" else None
        guard = softmax and editor.made_by(node.input[0], "IsNaN")
        if node.op_type == "Add" and _hides_nothing(editor, node.input[1]):
            same[node.output[0]] = node.input[0]
        elif softmax and guard and guard.input == softmax.output and softmax.input[0] in same:
            same[node.output[0]] = softmax.output[0]
        else:
            editor.keep(kept := copy.deepcopy(node))
            kept.input[:] = [same.get(name, name) for name in node.input]
    return editor.finish() if same else model


def _hides_nothing(editor: Editor, mask: str) -> bool:
    """Whether this is `where(expand(visible), 0, ...)`, with `visible` a constant that is true everywhere."""
    where = editor.made_by(mask, "Where")
    expand = where and editor.made_by(where.input[0], "Expand")
    if not where or not expand or not {expand.input[0], where.input[1]} <= editor.constants.keys():
        return False
    return bool(editor.array(expand.input[0]).all() and not editor.array(where.input[1]).any())


def _widen_colours(editor: Editor, node: NodeProto) -> bool:
    """Repeat three colour constants along a row of pixels, or the CPU starts a new loop for each pixel."""
    shape = editor.shapes.get(node.input[0], [])
    if not editor.has_fixed_weights(node) or editor.constants[node.input[1]].dims != [3]:
        return False
    if len(shape) != 4 or not shape[2]:
        return False
    row = np.tile(editor.array(node.input[1]), (shape[2], 1))
    editor.add(node.op_type, node.input[0], row, output=node.output[0])
    return True


def _fold_scale(editor: Editor, node: NodeProto) -> bool:
    """Fold a constant gain for each channel, such as a ViT's LayerScale, into the linear layer before it."""
    linear = editor.linear(node.input[0]) if editor.has_fixed_weights(node) else None
    if linear is None or len(editor.readers[node.input[0]]) > 1:
        return False
    (source, weight, bias), gain = linear, editor.array(node.input[1])
    if gain.shape != bias.shape:
        return False
    editor.add("Add", editor.add("MatMul", source, weight * gain), bias * gain, output=node.output[0])
    return True


def _fold_batch_norm(editor: Editor, norm: NodeProto) -> bool:
    """Fold a BatchNorm into its convolution. torch's exporter misses some, such as those after a max pool."""
    pool = editor.made_by(norm.input[0], "MaxPool")
    conv = editor.made_by((pool or norm).input[0], "Conv")
    if not conv or not all(map(editor.has_fixed_weights, (conv, norm))):
        return False
    if any(len(editor.readers[node.output[0]]) > 1 for node in (conv, pool) if node):
        return False
    gain, shift, mean, variance = map(editor.array, norm.input[1:])
    gain = gain / np.sqrt(variance + np.float32(attributes(norm).get("epsilon", 1e-5)))
    # Only a positive gain can move before a max pool, so a negative gain's sign is applied after it.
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
