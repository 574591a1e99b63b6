"""The work of the predict command, from its paths to its lines of output."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import atomic
from hypermix_fast.common.outputs import EXAMPLES
from hypermix_fast.common.progress import note, track
from hypermix_fast.data import Failure, find_images
from hypermix_fast.prediction.classifier import DEFAULT_KEEP, FewShotClassifier, Prediction, check_aim
from hypermix_fast.prediction.contact_sheet import ContactSheet
from hypermix_fast.prediction.examples import open_support
from hypermix_fast.prediction.text import csv_lines, json_lines, table_lines

_SOURCES = {
    "support": "estimated from the support set",
    "model": "stored in the model, as the support set is too small to tell: check it on your images",
    "given": "as given",
    "calibrated": "calibrated on examples",
}


def prepare_classifier(
    model: str,
    support: Path | None,
    *,
    keep: float | None,
    threshold: float | None,
    known: Path | None,
    unknown: Path | None,
    device: str,
    image_size: int | None,
) -> FewShotClassifier:
    """Fit `support`, or open a saved classifier. What can be checked is checked before the model loads."""
    if threshold is not None and (keep is not None or known):
        raise InputError("--threshold sets the threshold itself, so it cannot go with --keep or --known")
    if unknown and not known:
        raise InputError("--unknown needs --known too: further images of your classes")
    aim = DEFAULT_KEEP if keep is None else keep
    check_aim(aim, threshold)
    find_images(filter(None, (known, unknown)))
    if support:
        images = open_support(support)
        classifier = FewShotClassifier(model, device=device, image_size=image_size, progress=True)
        classifier.fit(images, keep=aim, threshold=0.0 if known else threshold)
    elif (Path(model) / EXAMPLES).exists():
        classifier = FewShotClassifier.load(model, device=device)
        if image_size not in (None, size := classifier.engine.image_size):
            raise InputError(f"this classifier was fitted at {size} px: pass --support to fit it again")
        if not known and (keep, threshold) != (None, None):
            classifier.set_threshold(threshold, keep=keep)
    else:
        raise InputError("pass --support DIR, a folder that has a folder of images for each class")
    result = f": it {classifier.calibrate(known, unknown, keep=keep)}" if known else ""
    source = _SOURCES[classifier.threshold_source]
    note(f"Threshold {classifier.threshold:.4f} on {classifier.score}, {source}{result}", True)
    return classifier


def count_queries(paths: list[Path], report: Path | None) -> int:
    """Check the paths, and count their images."""
    # `--report photos/*.jpg` must not write over the first photo.
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise InputError(f"--report takes a file whose name ends in .html, not {report}")
    return sum(1 for _ in find_images(paths))


def print_predictions(
    classifier: FewShotClassifier, paths: list[Path], total: int, style: str, report: Path | None
) -> int:
    """Print a "table", "json" or "csv", name the bad images on stderr, and return how many those were."""
    sheet, failed = ContactSheet(classifier), 0

    def complain(failure: Failure) -> None:
        nonlocal failed
        failed += 1
        sheet.add(failure)
        note(printable(f"cannot read {failure.source}: {failure.reason}"), True)

    def predictions() -> Iterator[Prediction]:
        # On a terminal the rows themselves show progress.
        with track("Labelling", total, not sys.stdout.isatty()) as advance:
            for prediction in classifier.stream(find_images(paths), on_error=complain):
                sheet.add(prediction)
                yield prediction
                advance(1)

    rows = predictions()
    lines = {"table": table_lines(rows, classifier.classes), "json": json_lines(rows), "csv": csv_lines(rows)}
    # Opened first, so that a place that cannot be written is found before the long part.
    with atomic(report) if report else nullcontext() as scratch:
        for line in lines[style]:
            print(line)
        if scratch:
            sheet.write(scratch)
    return failed
