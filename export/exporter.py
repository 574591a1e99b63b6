"""Exporting a model to a folder of ONNX graphs."""

import copy
import time
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from hypermix_fast.common.arrays import check_finite
from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CHECKPOINT, CONFIG, EXAMPLES, WEIGHTS, claim
from hypermix_fast.common.progress import note, track
from hypermix_fast.data import DataSource, open_classes
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.runtime import choose_runtime
from hypermix_fast.engines.onnx.scorer import EpisodeScorer
from hypermix_fast.engines.torch_engine import open_torch_engine
from hypermix_fast.export.baking import bake
from hypermix_fast.export.checking import check_classifier, check_export
from hypermix_fast.export.fp16 import to_fp16
from hypermix_fast.export.int8 import to_int8
from hypermix_fast.export.report import ExportReport
from hypermix_fast.export.samples import calibration_images, check_images
from hypermix_fast.export.simplifying import simplify
from hypermix_fast.export.tracing import OPSET, trace_model
from hypermix_fast.export.winograd import with_winograd
from hypermix_fast.models.config import header
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.saving import describe, load
from hypermix_fast.prediction.classifier import DEFAULT_KEEP, FewShotClassifier, check_aim

MAX_BYTES = 2_000_000_000  # An ONNX file holds 2 GiB at most.


def export_onnx(
    model: HyperMix | StrPath,
    out: StrPath,
    *,
    precision: str = "fp32",
    image_size: int | None = None,
    calibrate: DataSource | None = None,
    support: StrPath | None = None,
    keep: float | None = None,
    threshold: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> ExportReport:
    """Write a model, a saved folder or "timm:NAME" as ONNX, once it has matched torch on `device`.

    `precision` is the backbone's; the head stays in fp32. int8 is calibrated on `calibrate`, or else on
    `support`. A `support` folder of class folders adds classifier.onnx, whose threshold keeps about `keep`
    (0.9) of the known images, unless `threshold` gives it. So does a saved classifier as the model.
    """
    start = time.perf_counter()
    with claim(out) as output:
        out = output.folder
        output.check((CONFIG, files.BACKBONE), overwrite=overwrite)
        if (out / WEIGHTS).exists() or (out / CHECKPOINT).exists():
            raise InputError(
                f"{out} holds a saved model, whose {CONFIG} an export would replace: choose another folder"
            )
        check_choice("precision", precision, files.PRECISIONS)
        choose_runtime(device, precision)
        if precision != "int8" and calibrate is not None:
            raise InputError(f"only int8 is calibrated, and the precision is {precision}")
        if precision == "int8" and calibrate is None:
            calibrate = support
        if precision == "int8" and calibrate is None:
            raise InputError("int8 needs images like the ones that it will see: pass --calibrate DATA")
        if support is None and (keep, threshold) != (None, None):
            raise InputError("a threshold belongs to a classifier: pass --support DIR too")
        if keep is not None and threshold is not None:
            raise InputError("--threshold sets the threshold itself, so it cannot go with --keep")
        keep = DEFAULT_KEEP if keep is None else keep
        check_aim(keep, threshold)
        fitted = (
            Path(str(model))
            if support is None and is_path(model) and Path(str(model), EXAMPLES).exists()
            else None
        )
        if fitted and (precision != "fp32" or image_size):
            raise InputError(
                "a saved classifier's features suit fp32 at its own size: pass --support to fit it again"
            )
        if support is not None:
            open_classes(support)  # A bad folder is refused before the long work.

        model = _own_copy(model, image_size)
        size = model.backbone.image_size
        if calibrate is not None:
            calibration, images = calibration_images(calibrate, size)
        else:
            calibration, images = None, check_images(size)
        reference = open_torch_engine(model, "cpu", None, None, "fp32")
        expected = reference.embed(images)
        check_finite(expected, lambda rows: ["the torch model"])

        note("Tracing the model", progress)
        graphs = trace_model(model)
        graphs |= _backbones(simplify(graphs[files.BACKBONE]), precision, calibration, progress)
        config = header("export") | describe(model)
        config |= {"precision": precision, "opset": OPSET, "features": model.head.dim, "files": {}}
        with output.replace(last=CONFIG) as scratch:
            _write(scratch, graphs, config)
            note("Checking it against torch", progress)
            scorer = EpisodeScorer(scratch, device=device)
            errors = check_export(scorer, reference, images, expected)
            classifier = None
            if support is not None:
                classifier = FewShotClassifier(scorer, progress=progress).fit(
                    support, keep=keep, threshold=threshold
                )
            elif fitted:
                classifier = FewShotClassifier.load(fitted, scorer)
            if classifier:
                _write(scratch, {files.CLASSIFIER: bake(graphs, scorer, classifier)}, config)
                check_classifier(EpisodeScorer(scratch, device=device), classifier, images)
    return ExportReport(
        folder=str(out),
        precision=precision,
        engine=scorer.name,
        files={name: record["bytes"] for name, record in config["files"].items()},
        checked_images=len(images),
        feature_error=errors.features,
        drift=errors.drift,
        head_error=errors.head,
        calibration_images=0 if calibration is None else len(calibration),
        classes=classifier.classes if classifier else None,
        threshold=classifier.threshold if classifier else None,
        seconds=time.perf_counter() - start,
    )


def _own_copy(model: HyperMix | StrPath, image_size: int | None) -> HyperMix:
    """The model on the CPU, in float32 and in eval mode. A caller's own stays as it is."""
    if not isinstance(model, HyperMix) and not is_path(model):
        raise InputError(
            f"export takes a HyperMix model, a saved folder or timm:NAME, not {type(model).__name__}"
        )
    own = model if isinstance(model, HyperMix) else load(model, image_size=image_size)
    if (size := 4 * sum(parameter.numel() for parameter in own.parameters())) > MAX_BYTES:
        raise InputError(f"the model has {size:,} bytes of weights, past the limit of {MAX_BYTES:,} for ONNX")
    if own is model:
        own = copy.deepcopy(own).cpu().float().resize(image_size)
    return own.eval()


def _backbones(
    graph: ModelProto, precision: str, calibration: Pixels | None, progress: bool
) -> dict[str, ModelProto]:
    if calibration is not None:
        with track("Calibrating", len(calibration), progress) as advance:
            return {files.BACKBONE: to_int8(graph, calibration, advance)}
    if precision == "fp16":
        return {files.BACKBONE: to_fp16(graph)}
    fast = with_winograd(graph)
    return {files.BACKBONE: graph} | ({files.WINOGRAD: fast} if fast else {})


def _write(folder: Path, graphs: dict[str, ModelProto], config: dict[str, Any]) -> None:
    for name, graph in graphs.items():
        graph.producer_name = "hypermix-fast"
        onnx.save(graph, folder / name)
        config["files"][name] = files.fingerprint(folder / name)
    write_json(folder / CONFIG, config)
