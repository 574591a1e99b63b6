"""A transformer's graph for the GPU, with each self-attention as ONNX Runtime's own Attention op.

That op never stores the S x S probabilities. Libraries split the heads in many ways, so the rewriter does not
match a pattern of reshapes. It sends numbered elements through them, and looks at where those end up.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto
from onnx.reference import ReferenceEvaluator

from hypermix_fast.engines.onnx.editing import DOMAIN, Editor, attributes

_LAYOUT_OPS = ("Reshape", "Transpose", "Slice", "Split", "Squeeze", "Unsqueeze", "Gather", "Identity")
_BATCH = 2


class _Projection(NamedTuple):
    """The queries, keys or values: `scale * (source @ weight + bias)`, split among `heads`."""

    source: str
    weight: NDArray[Any]
    bias: NDArray[Any]
    scale: float
    heads: int


def with_fused_attention(model: ModelProto) -> ModelProto | None:
    """The same function, or None if no self-attention is fused. One with a mask or RoPE is left alone."""
    if not any(node.op_type == "Softmax" for node in model.graph.node):
        return None
    editor = Editor(model, "attention")
    fused = False
    for node in model.graph.node:
        if node.op_type == "Reshape" and _fuse(editor, node):
            fused = True
        else:
            editor.keep(node)
    return editor.finish() if fused else None


def _fuse(editor: Editor, merge: NodeProto) -> bool:
    """Replace the Reshape that merges the heads of softmax(Q K^T) V, if it is one."""
    chain = [merge]
    for op in ("Transpose", "MatMul", "Softmax"):
        if not (node := editor.made_by(chain[-1].input[0], op)):
            return False
        chain.append(node)
    _, transpose, mix, softmax = chain
    scale, scores = _unscaled(editor, softmax.input[0])
    if not (product := editor.made_by(scores, "MatMul")):
        return False
    if attributes(transpose)["perm"] != [0, 2, 1, 3] or attributes(softmax).get("axis", -1) not in (-1, 3):
        return False
    # How each is laid out, starting from [B, S, heads, size].
    q = _projection(editor, product.input[0], (0, 2, 1, 3))
    k = _projection(editor, product.input[1], (0, 2, 3, 1))
    v = _projection(editor, mix.input[1], (0, 2, 1, 3))
    if not (q and k and v) or len({(part.source, part.heads, part.weight.shape) for part in (q, k, v)}) > 1:
        return False
    if v.scale != 1 or editor.shapes.get(merge.output[0]) != [*editor.shapes[q.source][:2], len(q.bias)]:
        return False
    weight, bias = np.hstack([q.weight, k.weight, v.weight]), np.hstack([q.bias, k.bias, v.bias])
    settings: dict[str, Any] = {"num_heads": q.heads, "scale": scale * q.scale * k.scale, "domain": DOMAIN}
    editor.add("Attention", q.source, weight, bias, output=merge.output[0], **settings)
    return True


def _unscaled(editor: Editor, name: str) -> tuple[float, str]:
    """A value as a constant number times another value."""
    node = editor.producers.get(name)
    if node is None or node.op_type not in ("Mul", "Div") or not editor.has_fixed_weights(node):
        return 1.0, name
    if (factor := editor.array(node.input[1])).size != 1:
        return 1.0, name
    return factor.item() ** (1 if node.op_type == "Mul" else -1), node.input[0]


def _projection(editor: Editor, name: str, layout: tuple[int, ...]) -> _Projection | None:
    """Follow a value back to a linear layer, and find which of that layer's columns it holds."""
    scale, name = _unscaled(editor, name)
    steps: list[tuple[NodeProto, str]] = []
    while (
        (node := editor.producers.get(name))
        and node.op_type in _LAYOUT_OPS
        and editor.has_fixed_weights(node)
    ):
        steps.append((node, name))
        name = node.input[0]
    linear = editor.linear(name)
    if linear is None or len(shape := editor.shapes.get(name, [])) != 3 or not all(shape[1:]):
        return None
    values = numbers = np.arange(_BATCH * prod(shape[1:])).reshape(_BATCH, *shape[1:])
    for node, result in reversed(steps):
        inputs = {node.input[0]: values} | {end: editor.array(end) for end in node.input[1:] if end}
        values = ReferenceEvaluator(node).run([result], inputs)[0]  # type: ignore[index]
    if values.ndim != 4:
        return None
    by_head = values.transpose(np.argsort(layout))
    columns = slice(by_head.flat[0], by_head.flat[0] + prod(by_head.shape[2:]))
    if not np.array_equal(by_head.reshape(*by_head.shape[:2], -1), numbers[..., columns]):
        return None
    source, weight, bias = linear
    return _Projection(source, weight[:, columns], bias[columns], scale, by_head.shape[2])
