"""Static int8 for a backbone's graph, as standard QuantizeLinear and DequantizeLinear pairs.

ONNX Runtime fuses each pair with the node between into an integer kernel. Activations, sums and pools that
follow a convolution get pairs too, so a CNN stays in integers from its first layer to its spatial mean.
A tensor's grid is its scale (the step between its 256 values) and its zero point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.onnx.editing import Editor, attributes, watch
from hypermix_fast.export.rounding import PAIR_LIMIT, grid

WEIGHT_LIMIT = PAIR_LIMIT // 2
_FOLLOWERS = ("Relu", "LeakyRelu", "Add", "MaxPool", "AveragePool")


class _Seen(NamedTuple):
    """A tensor's range and channel means during calibration."""

    low: float
    high: float
    means: NDArray[Any]


def to_int8(model: ModelProto, images: Pixels, advance: Callable[[int], None]) -> ModelProto:
    """Choose each tensor's range on these images [n, H, W, 3]."""
    model = _for_integer_kernels(model)
    editor = Editor(model, "int8")
    chosen, tensors = _choose(editor)
    if not chosen:
        raise InputError("this backbone has no convolutions or transformer layers to run in int8")
    seen = _calibrate(model, tensors, images, advance)
    grids = {name: grid(seen[name].low, seen[name].high) for name in tensors}
    integers: dict[str, str] = {}

    def quantized(name: str) -> str:
        if name not in integers:
            integers[name] = editor.add("QuantizeLinear", name, *grids[name])
        return editor.add("DequantizeLinear", integers[name], *grids[name])

    for node in model.graph.node:
        result = node.output[0]
        if result not in chosen:
            editor.keep(node)
            continue
        inputs = [quantized(name) if name in grids else name for name in node.input]
        if node.op_type in ("Conv", "MatMul"):
            inputs[1:] = _weights(editor, node, grids[node.input[0]][0], seen[node.input[0]].means)
        if node.op_type == "MaxPool":  # It is fused only if it keeps its input's grid.
            grids[result] = grids[node.input[0]]
        if node.op_type == "MatMul" or result not in grids:
            editor.add(node.op_type, *inputs, output=result, **attributes(node))
            continue
        exact = editor.add(node.op_type, *inputs, **attributes(node))
        integers[result] = editor.add("QuantizeLinear", exact, *grids[result])
        editor.add("DequantizeLinear", integers[result], *grids[result], output=result)
    return editor.finish()


def _for_integer_kernels(model: ModelProto) -> ModelProto:
    """The same function, in the forms for which ONNX Runtime's integer kernels are fastest."""
    editor = Editor(model, "kernels")
    for node in model.graph.node:
        settings, shape = attributes(node), editor.shapes.get(node.input[0], []) if node.input else []
        channels = shape[1] if len(shape) == 4 else 0
        plain = not any(settings.get("pads", ())) and not settings.get("ceil_mode")
        if node.op_type == "AveragePool" and plain and channels and channels % 16 == 0:
            size, strides = settings["kernel_shape"], settings.get("strides", [1, 1])
            weight = np.full((channels, 1, *size), 1 / np.prod(size), np.float32)
            editor.add("Conv", node.input[0], weight, output=node.output[0], group=channels, strides=strides)
        elif node.op_type == "Conv" and editor.has_fixed_weights(node) and _takes_colours(editor, node):
            # The direct kernel reads channels four at a time.
            images = editor.add("Pad", node.input[0], [0, 0, 0, 0, 0, 1, 0, 0])
            weight = np.pad(editor.array(node.input[1]), [(0, 0), (0, 1), (0, 0), (0, 0)])
            editor.add("Conv", images, weight, *node.input[2:], output=node.output[0], **settings)
        else:
            editor.keep(node)
    return editor.finish()


def _takes_colours(editor: Editor, conv: NodeProto) -> bool:
    weight = editor.constants[conv.input[1]].dims
    return len(weight) == 4 and weight[1] == 3 and attributes(conv).get("group", 1) == 1


def _choose(editor: Editor) -> tuple[set[str], list[str]]:
    """The results of the nodes that will run in integers, and the tensors that need a grid."""
    chosen: set[str] = set()
    held: set[str] = set()
    tensors: dict[str, None] = {}
    for node in editor.model.graph.node:
        result = node.output[0]
        layer = node.op_type in ("Conv", "MatMul") and editor.has_fixed_weights(node)
        if layer and len(editor.constants[node.input[1]].dims) == (4 if node.op_type == "Conv" else 2):
            tensors[node.input[0]] = None
        elif node.op_type not in _FOLLOWERS or not held.issuperset(node.input) or len(node.output) > 1:
            continue
        chosen.add(result)
        # A linear layer's result stays in floats, for the norm or GELU after it.
        if node.op_type != "MatMul":
            held.add(result)
            # Before a ReLU no grid is needed: that of the ReLU's result starts at zero, and so clips.
            if [reader.op_type for reader in editor.readers[result]] != ["Relu"] or "Pool" in node.op_type:
                tensors[result] = None
    return chosen, list(tensors)


def _calibrate(
    model: ModelProto, tensors: list[str], images: Pixels, advance: Callable[[int], None]
) -> dict[str, _Seen]:
    records: dict[str, list[_Seen]] = {name: [] for name in tensors}
    for name, values in watch(model, tensors, images, advance):
        means = values.mean((0, 2, 3)) if values.ndim == 4 else np.zeros(0)
        records[name].append(_Seen(values.min(), values.max(), means))
    # Average the batches' extremes, so that one unusual image does not stretch the range.
    return {
        name: _Seen(*(np.mean(part, 0) for part in zip(*seen, strict=True))) for name, seen in records.items()
    }


def _weights(editor: Editor, node: NodeProto, input_step: np.float32, input_means: NDArray[Any]) -> list[str]:
    """A layer's weights, with a step for each output channel, and a convolution's bias."""
    conv = node.op_type == "Conv"
    weight = editor.array(node.input[1])
    steps = np.abs(weight).max((1, 2, 3) if conv else 0, keepdims=True) / WEIGHT_LIMIT
    if conv:  # With nearly zero weights, the step would be too small for the bias to fit in 32 bits.
        steps = np.maximum(steps, np.abs(editor.bias(node)).reshape(steps.shape) / input_step / 2**30)
    steps = np.maximum(steps, 1e-20).astype(np.float32)
    rounded = np.rint(weight / steps)
    zeros = np.zeros(steps.size, np.int8)
    results = [
        editor.add("DequantizeLinear", rounded.astype(np.int8), steps.ravel(), zeros, axis=int(not conv))
    ]
    if conv:
        # The bias corrects the mean error from rounding the weights (Nagel et al., 2019).
        groups = attributes(node).get("group", 1)
        errors = (weight - rounded * steps).sum((2, 3)).reshape(groups, len(weight) // groups, -1)
        bias = editor.bias(node) + (errors @ input_means.reshape(groups, -1, 1)).ravel()
        bias_steps = input_step * steps.ravel()
        whole = np.rint(bias / bias_steps).astype(np.int32)
        results.append(editor.add("DequantizeLinear", whole, bias_steps, zeros.astype(np.int32), axis=0))
    return results
