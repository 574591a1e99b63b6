"""The work of the predict command, from its paths to its lines of output."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.progress import note, track
from hypermix_fast.data import Failure, ImageSet, ImageSource, each_image, open_support
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.prediction.classifier import FewShotClassifier, Prediction
from hypermix_fast.prediction.contact_sheet import ContactSheet, check_sheet_path
from hypermix_fast.prediction.saving import is_saved_classifier
from hypermix_fast.prediction.text import csv_lines, json_lines, table_lines
from hypermix_fast.prediction.threshold import check_threshold_options


def prepare_classifier(
    model: str,
    support: Path | None,
    queries: list[Path],
    *,
    keep: float | None,
    threshold: float | None,
    known: Path | None,
    unknown: Path | None,
    device: str,
    image_size: int | None,
    precision: str | None,
) -> FewShotClassifier:
    """Fit `support`, or open a saved classifier. What can be checked is checked before the model loads."""
    check_threshold_options(keep, threshold)
    if threshold is not None and known:
        raise InputError("--threshold cannot go with --known, which calibrates one: give only one of them")
    if unknown and not known:
        raise InputError("--unknown needs --known too: further images of your classes")
    _images(filter(None, (known, unknown)))
    if support:
        images = open_support(support)
        _check_apart(images, support, queries)
        classifier = FewShotClassifier(
            model, device=device, image_size=image_size, precision=precision, progress=True
        )
        classifier.fit(images, keep=1 if known else keep, threshold=threshold)
    elif is_saved_classifier(model):
        classifier = FewShotClassifier.load(model, device=device, precision=precision)
        if image_size not in (None, size := classifier.engine.image_size):
            raise InputError(f"this classifier was fitted at {size} px: pass --support to fit it again")
        if not known and (keep, threshold) != (None, None):
            classifier.set_threshold(threshold, keep=keep)
    else:
        raise InputError("pass --support DIR, a folder that has a folder of images for each class")
    if known:
        classifier.calibrate(known, unknown, keep=keep)
    # `fit` has already described a threshold that it estimated.
    if not support or classifier.threshold_source in ("given", "calibrated"):
        note(classifier.describe_threshold(), True)
    return classifier


def count_queries(paths: list[Path], report: Path | None) -> int:
    """Check the paths, and count their images."""
    if report:
        # `--report photos/*.jpg` must not be read as a report and all photos but the first.
        if report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report takes a file whose name ends in .html, not {report}")
        check_sheet_path(report)
    return sum(1 for _ in _images(paths))


def print_predictions(
    classifier: FewShotClassifier, paths: list[Path], total: int, style: str, report: Path | None
) -> int:
    """Print a "table", "json" or "csv", name the bad images on stderr, and return how many those were."""
    sheet, failed = ContactSheet(classifier), 0

    def complain(failure: Failure) -> None:
        nonlocal failed
        failed += 1
        sheet.add(failure)
        note(printable(failure.message), True)

    def predictions() -> Iterator[Prediction]:
        # On a terminal the rows themselves show progress.
        with track("Labelling", total, not sys.stdout.isatty()) as advance:
            for prediction in classifier.stream(_images(paths), on_error=complain):
                sheet.add(prediction)
                yield prediction
                advance(1)

    rows = predictions()
    lines = {"table": table_lines(rows, classifier.classes), "json": json_lines(rows), "csv": csv_lines(rows)}
    for line in lines[style]:
        print(line)
    if report:
        sheet.write(report)
    return failed


def _images(paths: Iterable[Path]) -> Iterator[ImageSource]:
    """The images of files, folders, archives and lists. A path that does not exist is refused at once."""
    return chain(*map(each_image, paths))


def _check_apart(images: ImageSet, support: Path, queries: list[Path]) -> None:
    """A `--support` one level too high makes the folder of queries one of the classes."""
    own = {Path(source).resolve() for source in images.sources() if is_path(source)}
    for path in queries:
        if all(is_path(image) and Path(image).resolve() in own for image in each_image(path)):
            raise InputError(
                f"{path} is part of the support set {support}, so it would be matched with itself: give "
                "--support the folder that holds only your class folders, and label other images"
            )
