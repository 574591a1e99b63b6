"""The predict command, for users' own photos, and the doctor command, which checks an installation."""

import io
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hypermix_fast.cli.options import Device, ImageSize, Model
from hypermix_fast.common.errors import InputError


def predict(
    model: Model,
    paths: Annotated[
        list[Path], Argument(metavar="PATHS...", help="Images, folders, archives or CSV lists.")
    ],
    support: Annotated[
        Path | None,
        Option(metavar="DIR", help="A folder of images for each class. A saved classifier needs none."),
    ] = None,
    keep: Annotated[
        float | None, Option(metavar="SHARE", help="Keep this share of known images. Default: 0.9.")
    ] = None,
    threshold: Annotated[float | None, Option(metavar="SCORE", help="Call lower scores unknown.")] = None,
    known: Annotated[
        Path | None, Option(metavar="DIR", help="Calibrate on these further images of the classes.")
    ] = None,
    unknown: Annotated[
        Path | None, Option(metavar="DIR", help="With --known, images of none of the classes.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a contact sheet.")] = None,
    image_size: ImageSize = None,
    device: Device = "auto",
    precision: Annotated[
        str | None, Option(help="The backbone's: fp32, fp16 or bf16. Default: fp16 on a GPU, else fp32.")
    ] = None,
) -> None:
    """Label images as one of your classes, or as unknown."""
    from hypermix_fast.prediction.command import count_queries, prepare_classifier, print_predictions
    from hypermix_fast.prediction.streams import ignoring_closed_output

    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if as_csv else None, errors="backslashreplace")
    if sys.stdout is None and not report:
        raise InputError("standard output is closed, so the answers would be lost: pass --report FILE.html")
    style = "json" if as_json else "csv" if as_csv else "table"
    with ignoring_closed_output() if report else nullcontext():
        total = count_queries(paths, report)
        classifier = prepare_classifier(
            model,
            support,
            paths,
            keep=keep,
            threshold=threshold,
            known=known,
            unknown=unknown,
            device=device,
            image_size=image_size,
            precision=precision,
        )
        failed = print_predictions(classifier, paths, total, style, report)
    if failed:
        raise InputError(f"{failed:,} of {total:,} images could not be read, and have no answer")


def doctor(device: Device = "auto") -> None:
    """Show versions, devices and what would really run, and how to fix what is missing."""
    from hypermix_fast.cli.doctor import examine

    findings = examine(device)
    print(*findings, sep="\n")
    if any(finding.fatal for finding in findings):
        raise Exit(1)
