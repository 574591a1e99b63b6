"""A backbone's graph in half precision. Its images stay uint8 and its features float32."""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from hypermix_fast.engines.onnx.editing import Editor

_FLOAT32_INPUTS = {"Resize": (1, 2)}  # ONNX fixes their type.


def to_fp16(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    del result.graph.value_info[:]
    editor, outputs = Editor(result, "fp16"), [value.name for value in model.graph.output]
    for node in result.graph.node:
        for place, name in enumerate(node.input):
            fixed = place in _FLOAT32_INPUTS.get(node.op_type, ())
            if (
                name in editor.constants
                and editor.constants[name].data_type == TensorProto.FLOAT
                and not fixed
            ):
                node.input[place] = editor.constant(_half(editor.constants[name]))
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
            if attribute.t.data_type == TensorProto.FLOAT:
                attribute.t.CopyFrom(numpy_helper.from_array(_half(attribute.t)))
        for ends in (node.input, node.output):
            ends[:] = [f"half_{name}" if name in outputs else name for name in ends]
        editor.keep(node)
    for name in outputs:
        editor.add("Cast", f"half_{name}", to=TensorProto.FLOAT, output=name)
    return editor.finish()


def _half(tensor: TensorProto) -> np.ndarray:
    """A finite number stays finite, and a small one, such as an epsilon, does not become zero."""
    values, limits = numpy_helper.to_array(tensor), np.finfo(np.float16)
    sizes = np.clip(np.abs(values), limits.smallest_subnormal, limits.max)
    return np.where(np.isfinite(values), np.sign(values) * sizes, values).astype(np.float16)
