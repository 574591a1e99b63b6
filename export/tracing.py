"""From the torch formulas to ONNX graphs.

Each call of the exporter has a large fixed cost, so all graphs are traced as one and then cut apart.
"""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import onnx_ir
import torch
from onnx import ModelProto
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch._dynamo.exc import UserError
from torch.nn.functional import embedding

from hypermix_fast.common.errors import InputError
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.editing import cut, name_axes
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.ops.logits import LOGIT_SCORES, NO_RIVAL, class_logits, score_logits

OPSET = 18  # From opset 22, MaxPool has no CUDA kernel.
IR_VERSION = 8  # The lowest that holds opset 18, so that old runtimes load the files.

_RESULTS = ("logits", "prediction", *LOGIT_SCORES)
# The prefix "in." separates an input from an earlier graph's output of the same name.
_GRAPHS = {
    files.HYPERNETWORK: (["in.features"], ["codes", "vectors"]),
    files.HEAD: (["in.codes", "in.vectors", "support", "labels", "queries"], ["weights", *_RESULTS]),
    files.QUERIES: (["weights", "in.vectors", "queries"], list(_RESULTS)),
}
_AXES = dict.fromkeys(("images", "features", "early", "codes", "vectors"), "B")
_AXES |= dict.fromkeys(("queries", "prediction", *LOGIT_SCORES), "EQ")
_AXES |= {"support": "ES", "labels": "ESN", "weights": "EN", "logits": "EQN"}


class _Parts(nn.Module):
    def __init__(self, model: HyperMix) -> None:
        super().__init__()
        self.backbone, self.head, self.mirror = copy.copy(model.backbone), model.head, model.backbone.mirror
        self.backbone.mirror = False

    def embed(self, images: Tensor) -> Sequence[Tensor]:
        """The features, and any early ones. Mirror images join the batch, so the network is stored once."""
        dim, early_dim = self.head.dim, self.backbone.early_dim
        both: Tensor = self.backbone(torch.cat([images, images.flip(2)]) if self.mirror else images, True)
        both = both.view(2, -1, dim + early_dim).mean(0) if self.mirror else both
        return (both[:, :dim], both[:, dim:]) if early_dim else (both,)

    def forward(
        self,
        images: Tensor,
        features: Tensor,
        codes: Tensor,
        vectors: Tensor,
        support: Tensor,
        labels: Tensor,
        queries: Tensor,
    ) -> tuple[Tensor, ...]:
        weights = self.head.weights(embedding(support, codes), labels)
        logits = class_logits(embedding(queries, vectors), weights)
        # ONNX Runtime's log-sum-exp underflows when a row starts with -inf and the rest are far below zero.
        finite = torch.threshold(logits, NO_RIVAL, NO_RIVAL)
        scores = [score_logits(finite, name) for name in LOGIT_SCORES]
        results = weights, logits, scores[0][1], *(score for score, _ in scores)
        return *self.embed(images), *self.head(features), *results


def trace_model(model: HyperMix) -> dict[str, ModelProto]:
    """The fp32 graphs of a model that is on the CPU in eval mode, by file name."""
    size, features = model.backbone.image_size, torch.ones(3, model.head.dim)
    with torch.no_grad():
        codes, vectors = model.head(features)
    # Every varying size is different and above 1, or the tracer would tie them together or fix them.
    examples = {
        "images": (torch.zeros(2, size, size, 3, dtype=torch.uint8), 1),
        "in.features": (features, 1),
        "in.codes": (torch.ones(4, codes.shape[1]), 1),
        "in.vectors": (torch.ones(5, vectors.shape[1]), 1),
        "support": (torch.zeros(6, 7, dtype=torch.int64), 2),
        "labels": (torch.ones(6, 7, 8), 3),
        "queries": (torch.zeros(6, 9, dtype=torch.int64), 2),
    }
    embedded = ["features", "early"] if model.backbone.early_dim else ["features"]
    whole = trace(_Parts(model), examples, [*embedded, "codes", "vectors", "weights", *_RESULTS])
    graphs = {}
    for file, (inputs, outputs) in ({files.BACKBONE: (["images"], embedded)} | _GRAPHS).items():
        ends = [{name: name.removeprefix("in.") for name in names} for names in (inputs, outputs)]
        graphs[file] = cut(whole, file.removesuffix(".onnx"), *ends)
        tables = {} if file == files.HYPERNETWORK else {"codes": ["code_rows"], "vectors": ["vector_rows"]}
        name_axes(graphs[file], {**_AXES, **tables})
    return graphs


def trace(module: nn.Module, examples: dict[str, tuple[Tensor, int]], outputs: Sequence[str]) -> ModelProto:
    """`examples` maps each input's name to a tensor and the number of its leading axes that vary."""
    tensors = tuple(tensor for tensor, _ in examples.values())
    varying = [dict.fromkeys(range(count), torch.export.Dim.DYNAMIC) for _, count in examples.values()]
    try:
        with _quiet(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            export = partial(torch.export.export, module.eval(), tensors, dynamic_shapes=varying)
            try:
                traced = export(strict=False)
            except UserError:  # A call such as len(x) fixes the batch size, unless Dynamo traces the code.
                traced = export(strict=True)
            program = torch.onnx.export(
                traced, input_names=list(examples), output_names=outputs, opset_version=OPSET, verbose=False
            )
    except Exception as error:  # The tracer raises many kinds of error, and wraps the informative one.
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise InputError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    if program.model.opset_imports[""] != OPSET:
        raise InputError(
            f"this model needs ONNX opset {program.model.opset_imports['']}, but exports use {OPSET}"
        )
    ClearMetadataAndDocStringPass()(program.model)  # They hold stack traces, with the paths of this machine.
    for value in onnx_ir.convenience.create_value_mapping(program.model.graph).values():
        value.metadata_props.clear()
    model = program.model_proto
    model.ir_version = IR_VERSION
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's warnings about its internals. The result is checked against torch anyway."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
