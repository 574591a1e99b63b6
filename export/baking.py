"""One ONNX file from images to labels, with a support set's weights and threshold inside."""

import json

import numpy as np
from onnx import ModelProto, TensorProto, helper

from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.editing import Editor
from hypermix_fast.models.config import FORMAT
from hypermix_fast.prediction.classifier import FewShotClassifier

UNKNOWN = -1
_OUTPUTS = {"label": TensorProto.INT64, "score": TensorProto.FLOAT, "best": TensorProto.INT64}


def bake(graphs: dict[str, ModelProto], classifier: FewShotClassifier) -> ModelProto:
    """Chain an export's graphs, with the batch of images as the queries of one episode."""
    backbone, hypernetwork, scoring = (
        graphs[name] for name in (files.BACKBONE, files.HYPERNETWORK, files.QUERIES)
    )
    outputs = [helper.make_tensor_value_info(name, kind, ["B"]) for name, kind in _OUTPUTS.items()]
    constants = [tensor for part in (backbone, hypernetwork, scoring) for tensor in part.graph.initializer]
    graph = helper.make_graph([], "classifier", backbone.graph.input, outputs, constants)
    editor = Editor(
        helper.make_model(graph, opset_imports=backbone.opset_import, ir_version=backbone.ir_version), "baked"
    )

    editor.add("Identity", classifier.support.weights[None], output="weights")
    count = editor.add("Gather", editor.add("Shape", "images"), 0)
    editor.add("Unsqueeze", editor.add("Range", 0, count, 1), [0], output="queries")
    for node in (*backbone.graph.node, *hypernetwork.graph.node, *scoring.graph.node):
        editor.keep(node)

    # A maximum can ignore NaN. This term is 0, or NaN if any logit is not finite, and makes the score NaN.
    broken = editor.add("ReduceSum", editor.add("Sub", "logits", "logits"), [2], keepdims=0)
    editor.add("Squeeze", editor.add("Add", classifier.score, broken), [0], output="score")
    editor.add("Squeeze", "prediction", [0], output="best")
    known = editor.add("GreaterOrEqual", "score", _round_up(classifier.threshold))
    editor.add("Where", known, "best", UNKNOWN, output="label")

    model = editor.finish()
    metadata = {
        "format": str(FORMAT),
        "classes": json.dumps(classifier.classes),
        "unknown_label": str(UNKNOWN),
        "score": classifier.score,
        "threshold": repr(classifier.threshold),
        "image_size": str(classifier.engine.image_size),
        "resize": classifier.engine.resize.rule,
        "pixels": "upright RGB, uint8, [B, H, W, 3]",
    }
    helper.set_model_props(model, metadata)
    return model


def _round_up(threshold: float) -> np.float32:
    """The smallest float32 that is at least `threshold`, so that the same scores pass."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    return nearest if float(nearest) >= threshold else np.nextafter(nearest, np.float32(np.inf))
