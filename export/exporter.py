"""Exporting a model to a folder of ONNX graphs."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from hypermix_fast.common.arrays import check_finite
from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CONFIG, claim
from hypermix_fast.common.progress import note, track
from hypermix_fast.data import DataSource, open_support
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.engine import ModelSource
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.runtime import choose_runtime
from hypermix_fast.engines.onnx.scorer import EpisodeScorer
from hypermix_fast.export.attention import with_fused_attention
from hypermix_fast.export.carrying import carried, without_folders
from hypermix_fast.export.checking import check_classifier, check_export
from hypermix_fast.export.fp16 import to_fp16
from hypermix_fast.export.int8 import to_int8
from hypermix_fast.export.int8_tokens import tokens_to_int8
from hypermix_fast.export.report import ExportReport
from hypermix_fast.export.samples import calibration_images, check_images, photos_of
from hypermix_fast.export.simplifying import simplify, with_fusable_gelu
from hypermix_fast.export.source import check_no_weights_are_lost, check_support, has_classes, open_source
from hypermix_fast.export.static_shapes import with_static_shapes
from hypermix_fast.export.tracing import OPSET, trace_model
from hypermix_fast.export.winograd import with_winograd
from hypermix_fast.models.config import header, read_config
from hypermix_fast.models.hypermix import HyperMix, describe
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.saving import write_state
from hypermix_fast.prediction.threshold import check_threshold_options


def export_onnx(
    model: ModelSource,
    out: StrPath,
    *,
    precision: str = "fp32",
    image_size: int | None = None,
    calibrate: DataSource | None = None,
    support: DataSource | None = None,
    unknown: Any = None,
    adapt: bool | None = None,
    keep: float | None = None,
    threshold: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> ExportReport:
    """Write a model as a folder of ONNX graphs, once they have given the same answers as torch.

    Args:
        model: A saved folder, a name such as "timm:NAME" or "hf:NAME", a `HyperMix`, a `Backbone`, or another
            module. A fitted or saved `FewShotClassifier` also gives classifier.onnx, in any precision.
        out: The folder to write.
        precision: The backbone's: "fp32", "fp16" (for GPUs) or "int8" (for CPUs). The head stays in fp32.
        image_size: The side of the images, if not the model's own. A bare module needs it.
        calibrate: Images like the ones that an int8 export will see, as any kind of data. The default is
            `support`, or a classifier's own photos.
        support: Labelled images, as any kind of data. They add classifier.onnx, from images to labels.
        unknown: Images of none of the classes of `support`. Images like them then score lower.
        adapt: Whether to adapt to `support`, as in `FewShotClassifier.fit`.
        keep: The share of known images that the classifier's threshold keeps. The default is 0.9.
        threshold: The lowest score that counts as known, in place of `keep`.
        device: Where ONNX Runtime runs the check: "auto", "cpu", "cuda" or "cuda:N".
        overwrite: Replace an earlier export in `out`. Files that this library did not write always stay.
        progress: Show progress on stderr.
    """
    start = time.perf_counter()
    with claim(out) as output:
        output.check((CONFIG, files.BACKBONE), overwrite=overwrite)
        unknown = list(unknown) if isinstance(unknown, Iterator) else unknown  # It may be read twice.
        options: dict[str, Any] = {"unknown": unknown, "adapt": adapt, "keep": keep, "threshold": threshold}
        _check_options(model, precision, device, calibrate, support, options)
        examples = None if support is None else open_support(support)
        reference, classifier = open_source(model, image_size, refit=examples is not None)
        check_no_weights_are_lost(output.folder, model, reference)
        if examples is not None:
            check_support(reference, examples, options)
        if precision == "int8":
            typical: Any = examples if calibrate is None else calibrate
            if typical is None and classifier:
                typical = photos_of(classifier)
            calibration, images = calibration_images(typical, reference.resize)
        else:
            calibration, images = None, check_images(reference.image_size)
        expected = reference.embed(images, early=True)
        check_finite(expected, lambda rows: ["the torch model"])

        note("Tracing the model", progress)
        graphs = trace_model(own := reference.model())
        graphs |= _backbones(graphs[files.BACKBONE], precision, calibration, progress)
        with output.replace(last=CONFIG) as scratch:
            _write(scratch, graphs, _config(own, precision))
            note("Checking it against torch", progress)
            scorer = EpisodeScorer(scratch, device=device, exact=precision == "fp32")
            errors = check_export(scorer, reference, images, expected)
            if examples is not None:
                classifier = FewShotClassifier(scorer, progress=progress).fit(examples, **options)
            if classifier is not None:
                state = without_folders(carried(classifier._state, scorer))
                write_state(scratch, state, single_file=True)
                check_classifier(scorer.runtime.open(scratch / files.CLASSIFIER), state.support, images)
            sizes = {name: file["bytes"] for name, file in read_config(scratch, "export")["files"].items()}
    return ExportReport(
        folder=str(output.folder),
        precision=precision,
        engine=scorer.name,
        files=sizes,
        checked_images=len(images),
        feature_error=errors.features,
        drift=errors.drift,
        head_error=errors.head,
        calibration_images=0 if calibration is None else len(calibration),
        classes=classifier.classes if classifier else None,
        threshold=classifier.threshold if classifier else None,
        threshold_source=classifier.threshold_source if classifier else None,
        threshold_origin=classifier.threshold_origin if classifier else None,
        seconds=time.perf_counter() - start,
    )


def _check_options(
    model: object, precision: str, device: str, calibrate: object, support: object, options: dict[str, Any]
) -> None:
    check_choice("precision", precision, files.PRECISIONS)
    choose_runtime(device, precision)
    if precision != "int8" and calibrate is not None:
        raise InputError(f"only int8 is calibrated, and the precision is {precision}")
    if precision == "int8" and calibrate is None and support is None and not has_classes(model):
        raise InputError("int8 needs images like the ones that it will see: pass --calibrate DATA")
    if support is None and (given := [name for name, value in options.items() if value is not None]):
        raise InputError(f"--{given[0]} is for fitting a classifier: pass --support DIR too")
    check_threshold_options(options["keep"], options["threshold"])


def _backbones(
    traced: ModelProto, precision: str, calibration: Pixels | None, progress: bool
) -> dict[str, ModelProto]:
    """The backbone's graph in this precision, and the forms of it that are faster on one kind of device."""
    graph = simplify(with_static_shapes(traced))
    if calibration is not None:
        with track("Calibrating", len(calibration), progress) as advance:
            rounded = tokens_to_int8(graph, calibration, advance) or to_int8(graph, calibration, advance)
        return {files.BACKBONE: rounded}
    graph = with_fusable_gelu(graph)
    forms = {files.BACKBONE: graph, files.FUSED: with_fused_attention(graph)}
    if precision == "fp16":
        return {name: to_fp16(form) for name, form in forms.items() if form}
    return {name: form for name, form in (forms | {files.WINOGRAD: with_winograd(graph)}).items() if form}


def _config(model: HyperMix, precision: str) -> dict[str, Any]:
    config = header("export") | describe(model)
    # An export gets shared and is never rebuilt, so it leaves out a recipe that may hold local paths.
    config["network"] = {"kind": config["network"]["kind"], "name": type(model.backbone.network).__name__}
    config |= {"precision": precision, "opset": OPSET, "features": model.head.dim}
    config["early_features"] = model.backbone.early_dim
    return config | {"fits_classes_apart": model.head.separate_classes, "files": {}}


def _write(folder: Path, graphs: dict[str, ModelProto], config: dict[str, Any]) -> None:
    for name, graph in graphs.items():
        graph.producer_name = "hypermix-fast"
        onnx.save(graph, folder / name)
        config["files"][name] = files.fingerprint(folder / name)
    write_json(folder / CONFIG, config)
