"""The commands for users' own photos: fit, measure and predict. Also doctor, which checks an installation."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hypermix_fast.cli.options import Device, ImageSize, Json, Out, Overwrite, prepare_output
from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import check_writable
from hypermix_fast.common.outputs import CONFIG, EXAMPLES, WEIGHTS, claim
from hypermix_fast.common.progress import note

DEFAULT_MODEL = "timm:vit_small_patch14_dinov2.lvd142m"

Keep = Annotated[float | None, Option(metavar="SHARE", help="Keep this share of known images. Default: 0.9.")]
Threshold = Annotated[
    float | None,
    Option(
        metavar="SCORE",
        help="Call lower scores unknown. Without --adapt, one up to 20 is for the unadapted score.",
    ),
]
Known = Annotated[
    Path | None, Option(metavar="DIR", help="Calibrate on these further images of the classes.")
]
Unknown = Annotated[
    Path | None, Option(metavar="DIR", help="Images of none of the classes, to learn to reject.")
]
Adapt = Annotated[
    bool | None,
    Option(
        "--adapt/--no-adapt",
        show_default=False,
        help="Adapt the features to your classes. Default: where it can.",
    ),
]
Precision = Annotated[str | None, Option(help="The backbone's: auto (the default), fp32, fp16 or bf16.")]
Cache = Annotated[bool, Option("--cache/--no-cache", help="Keep the photos' features for later runs.")]


def fit(
    out: Out,
    photos: Annotated[
        Path | None, Argument(metavar="PHOTOS", show_default=False, help="A folder of images for each class.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help=f"A model's folder, timm:NAME or hf:NAME. Default: {DEFAULT_MODEL}.",
        ),
    ] = None,
    update: Annotated[
        bool, Option("--update", help="Change the classifier in --out. PHOTOS are added.")
    ] = False,
    remove: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="With --update, a class or a photo to remove. Repeatable."),
    ] = None,
    keep: Keep = None,
    threshold: Threshold = None,
    known: Known = None,
    unknown: Unknown = None,
    adapt: Adapt = None,
    image_size: ImageSize = None,
    precision: Precision = None,
    cache: Cache = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Save a classifier of your photos, and say how good it is and what would help."""
    from hypermix_fast.data import open_support
    from hypermix_fast.prediction.fitting import Options, fit_classifier, open_classifier
    from hypermix_fast.prediction.review import Review
    from hypermix_fast.prediction.saving import is_saved_classifier

    if update and (model or overwrite):
        raise InputError(
            "--update keeps the classifier and its model, so it cannot go with --model or --overwrite"
        )
    if remove and not update:
        raise InputError("--remove changes a saved classifier: pass --update too")
    if not photos and not update:
        raise InputError("give PHOTOS, a folder that has a folder of images for each class")
    if is_saved_classifier(out) and not (update or overwrite):
        raise InputError(
            f"{out} holds a classifier: pass --update to add to it, or --overwrite to replace it"
        )
    if photos and out.resolve().is_relative_to(photos.resolve()):
        raise InputError(
            f"{out} is inside {photos}, where it would be taken for a class: choose another --out"
        )
    prepare_output()
    options = Options(keep, threshold, known, unknown, adapt, image_size, precision, device, cache)
    images = open_support(photos) if photos else None
    with claim(out) as output:
        if images and not update:
            output.check((CONFIG, EXAMPLES, WEIGHTS), overwrite=overwrite)
            classifier = fit_classifier(model or DEFAULT_MODEL, images, options)
        else:
            classifier = open_classifier(out, options, images, remove or ())
        classifier.save(output, overwrite=True)
    note(
        printable(f"Saved {out}. Classes: {len(classifier.classes):,}. Photos: {len(classifier.names):,}."),
        True,
    )
    review = Review(classifier)
    print(json.dumps(review.to_dict()) if as_json else review)


def measure(
    classifier: Annotated[Path, Argument(metavar="CLASSIFIER", help="The folder that fit or export wrote.")],
    folder: Annotated[
        Path,
        Argument(metavar="FOLDER", help="A folder of images for each class. Other folders are unknowns."),
    ],
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with charts and pictures.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", help="Try this in place of the saved one.")
    ] = None,
    precision: Precision = None,
    cache: Cache = True,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Score a classifier on labelled photos that it has not seen."""
    from hypermix_fast.data import open_support
    from hypermix_fast.prediction import measuring
    from hypermix_fast.prediction.fitting import Options, open_classifier
    from hypermix_fast.prediction.single_file import find_single_file

    if find_single_file(str(classifier)):
        raise InputError(
            f"{classifier} does not record which photos it learned from, so they could not be left out: "
            f"give the classifier's folder, or an exported folder that has {EXAMPLES}"
        )
    _check_report(report)
    prepare_output()
    options = Options(threshold=threshold, precision=precision, device=device, cache=cache)
    images = open_support(folder)
    result = measuring.measure(open_classifier(classifier, options), images, report=report)
    print(json.dumps(result.to_dict()) if as_json else result)
    note(printable(f"Wrote {report}"), report is not None)


def predict(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A saved or exported classifier, classifier.onnx, or any model with --support.",
        ),
    ],
    paths: Annotated[
        list[Path], Argument(metavar="PATHS...", help="Images, folders, archives or CSV lists.")
    ],
    support: Annotated[
        Path | None, Option(metavar="DIR", help="A folder of images for each class. A classifier needs none.")
    ] = None,
    keep: Keep = None,
    threshold: Threshold = None,
    known: Known = None,
    unknown: Unknown = None,
    adapt: Adapt = None,
    top: Annotated[
        int | None, Option(metavar="K", min=1, help="Also give the K nearest classes, with probabilities.")
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Also copy each photo into its class's folder.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a contact sheet.")] = None,
    image_size: ImageSize = None,
    precision: Precision = None,
    cache: Cache = True,
    device: Device = "auto",
) -> None:
    """Label images as one of your classes, or as unknown."""
    from hypermix_fast.prediction.command import check_queries, prepare_classifier, print_predictions
    from hypermix_fast.prediction.fitting import Options
    from hypermix_fast.prediction.streams import ignoring_closed_output

    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    prepare_output("utf-8" if as_csv else None)
    if sys.stdout is None and not (report or sort_into):
        raise InputError("standard output is closed, so the answers would be lost: pass --report FILE.html")
    style = "json" if as_json else "csv" if as_csv else "table"
    with ignoring_closed_output() if report or sort_into else nullcontext():
        _check_report(report)
        check_queries(paths, sort_into)
        if sort_into:
            check_writable(sort_into)
        options = Options(keep, threshold, known, unknown, adapt, image_size, precision, device, cache)
        classifier = prepare_classifier(model, support, paths, options)
        print_predictions(classifier, paths, style, top or 0, report, sort_into)


def doctor(device: Device = "auto") -> None:
    """Show versions, devices and what would really run, and how to fix what is missing."""
    from hypermix_fast.cli.doctor import examine

    findings = examine(device)
    print(*findings, sep="\n")
    if any(finding.fatal for finding in findings):
        raise Exit(1)


def _check_report(report: Path | None) -> None:
    from hypermix_fast.prediction.page import check_page_path

    if report:
        # `--report photos/*.jpg` must not be read as a report and all photos but the first.
        if report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report takes a file whose name ends in .html, not {report}")
        check_page_path(report)
