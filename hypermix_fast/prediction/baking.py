"""One ONNX file from images to labels, with a classifier inside. Writing it needs onnx, but not torch."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper

from hypermix_fast.common.files import write_json
from hypermix_fast.common.outputs import CONFIG
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.editing import Editor
from hypermix_fast.models.config import FORMAT, QUERY_TERM_GAIN, read_config
from hypermix_fast.prediction.adaptation import MARGIN, RIVAL_WEIGHT, RIVALS, SCALE, TINY, Adaptation
from hypermix_fast.prediction.state import State
from hypermix_fast.prediction.support import AdaptedSupport, Support

UNKNOWN = -1


def write_single_file(folder: Path, state: State) -> None:
    """Add classifier.onnx to the export in `folder`, and to the files that its config lists."""
    config, engine = read_config(folder, "export"), state.support.engine
    model = _chain(
        [onnx.load(folder / name) for name in (files.BACKBONE, files.HYPERNETWORK, files.QUERIES)], state
    )
    model.producer_name = "hypermix-fast"
    metadata = {
        "format": str(FORMAT),
        "classes": json.dumps(state.examples.classes),
        "unknown_label": str(UNKNOWN),
        "score": state.support.score,
        "threshold": repr(state.threshold.value),
        "precision": config["precision"],
        "image_size": str(engine.image_size),
        "resize": engine.resize.rule,
        "pixels": "upright RGB, uint8, [B, H, W, 3]",
    }
    helper.set_model_props(model, metadata)
    onnx.save(model, folder / files.CLASSIFIER)
    config["files"][files.CLASSIFIER] = files.fingerprint(folder / files.CLASSIFIER)
    write_json(folder / CONFIG, config)


def _chain(parts: list[ModelProto], state: State) -> ModelProto:
    backbone, hypernetwork, scoring = parts
    support, describe = state.support, helper.make_tensor_value_info
    kinds = {"label": TensorProto.INT64, "score": TensorProto.FLOAT, "best": TensorProto.INT64}
    outputs = [describe(name, kind, ["B"]) for name, kind in kinds.items()]
    if support.temperature:
        outputs.append(describe("probabilities", TensorProto.FLOAT, ["B", support.ways]))
    constants = [tensor for part in parts for tensor in part.graph.initializer]
    graph = helper.make_graph([], "classifier", backbone.graph.input, outputs, constants)
    editor = Editor(
        helper.make_model(graph, opset_imports=backbone.opset_import, ir_version=backbone.ir_version), "baked"
    )
    editor.nodes += (*backbone.graph.node, *hypernetwork.graph.node)
    if isinstance(support, AdaptedSupport):
        score, logits = _adapted(editor, support.adaptation, support.corrected)
    else:
        score, logits = _unadapted(editor, scoring, support)

    # A maximum can ignore NaN. This term is 0, or NaN if any logit is not finite, and makes the score NaN.
    broken = editor.add("ReduceSum", editor.add("Sub", logits, logits), [1], keepdims=0)
    editor.add("Add", score, broken, output="score")
    editor.add("ArgMax", logits, axis=1, keepdims=0, output="best")
    known = editor.add("GreaterOrEqual", "score", _round_up(state.threshold.value))
    editor.add("Where", known, "best", UNKNOWN, output="label")
    if support.temperature:
        editor.add(
            "Softmax", editor.add("Div", logits, np.float32(support.temperature)), output="probabilities"
        )
    return editor.finish()


def _unadapted(editor: Editor, scoring: ModelProto, support: Support) -> tuple[str, str]:
    """The scores [B] and logits [B, N] of the model's head, with the batch as the queries of one episode."""
    editor.add("Identity", support.weights[None], output="weights")
    count = editor.add("Gather", editor.add("Shape", "images"), 0)
    editor.add("Unsqueeze", editor.add("Range", 0, count, 1), [0], output="queries")
    editor.nodes += scoring.graph.node
    return editor.add("Squeeze", support.score, [0]), editor.add("Squeeze", "logits", [0])


def _adapted(editor: Editor, fitted: Adaptation, corrected: bool) -> tuple[str, str]:
    """The same for `Adaptation.answer`."""
    add, number = editor.add, np.float32

    def length(rows: str) -> str:
        return add("Max", add("ReduceL2", rows, [1]), number(TINY))

    def unit(rows: str) -> str:
        return add("Div", rows, length(rows))

    def against(rows: str, others: object) -> str:
        return add("Gemm", rows, np.asarray(others, number), transB=1)

    vectors = add("Slice", "vectors", [0], [-1], [1]) if corrected else "vectors"
    joined = add("Concat", *map(unit, (vectors, "early")[: len(fitted.widths)]), axis=1)
    joined = add("Mul", add("Sub", joined, fitted.centre), fitted.scale)
    directions = unit(add("Sub", joined, add("MatMul", against(joined, fitted.basis), fitted.basis)))
    cosines = add("Add", against(directions, fitted.prototypes), fitted.bias)

    rivals = min(RIVALS, len(fitted.prototypes) - 1)
    editor.keep(helper.make_node("TopK", [cosines, editor.constant([1 + rivals])], ["top", "top_classes"]))
    shares = np.array([1, *[-RIVAL_WEIGHT / max(rivals, 1)] * rivals], number)
    score = add("ReduceSum", add("Mul", "top", shares), [1], keepdims=0)
    if corrected:
        shifts = add("Gather", add("Div", "vectors", length(vectors)), -1, axis=1)
        score = add("Add", score, add("Div", shifts, number(QUERY_TERM_GAIN)))
    if len(fitted.negatives):
        nearest = add("ReduceMax", against(directions, fitted.negatives), [1], keepdims=0)
        doubt = add("Add", add("Sub", nearest, add("Gather", "top", 0, axis=1)), number(MARGIN))
        score = add("Sub", score, add("Relu", doubt))
    return add("Mul", add("Add", score, number(1)), number(SCALE)), add("Mul", cosines, number(SCALE))


def _round_up(threshold: float) -> np.float32:
    """The smallest float32 that is at least `threshold`, so that the same scores pass."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    return nearest if float(nearest) >= threshold else np.nextafter(nearest, np.float32(np.inf))
