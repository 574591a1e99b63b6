"""The command that exports."""

import json
from typing import Annotated

from typer import Option

import hypermix_fast as hm
from hypermix_fast.cli.options import Device, ImageSize, Json, Model, Out, Overwrite, given
from hypermix_fast.cli.prediction import Adapt, Keep, Threshold, Unknown


def export(
    model: Model,
    out: Out,
    precision: Annotated[str, Option(help="fp32, fp16 (for GPUs) or int8 (for CPUs).")] = "fp32",
    calibrate: Annotated[
        str | None, Option(metavar="DATA", help="Typical images, to calibrate int8 on.")
    ] = None,
    support: Annotated[
        str | None,
        Option(metavar="DATA", help="Labelled images: also write classifier.onnx for their classes."),
    ] = None,
    unknown: Unknown = None,
    adapt: Adapt = None,
    keep: Keep = None,
    threshold: Threshold = None,
    image_size: ImageSize = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Write a model or a classifier as ONNX, and check it against torch."""
    options = given(precision=precision, calibrate=calibrate, support=support, keep=keep, threshold=threshold)
    options |= given(unknown=unknown, adapt=adapt)
    report = hm.export_onnx(
        model, out, image_size=image_size, overwrite=overwrite, device=device, progress=True, **options
    )
    print(json.dumps(report.to_dict()) if as_json else report)
