"""The work of the predict command, from its paths to its lines of output."""

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.progress import note, track
from hypermix_fast.data import Failure, ImageSet, ImageSource, each_image, open_support
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.prediction.answers import Ranking
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.contact_sheet import ContactSheet
from hypermix_fast.prediction.fitting import Options, fit_classifier, open_classifier
from hypermix_fast.prediction.saving import is_saved_classifier
from hypermix_fast.prediction.single_file import SingleFile, find_single_file
from hypermix_fast.prediction.sorting import Sorter
from hypermix_fast.prediction.text import csv_lines, json_lines, table_lines

Classifier = FewShotClassifier | SingleFile


def check_queries(paths: list[Path], sort_into: Path | None) -> None:
    """Refuse a path that does not exist, and images that cannot be copied."""
    for path, images in zip(paths, list(map(each_image, paths)), strict=True):
        if sort_into and not all(map(is_path, images)):
            raise InputError(f"--sort-into copies files, and the images in {path} are not files of their own")


def prepare_classifier(model: str, support: Path | None, queries: list[Path], options: Options) -> Classifier:
    """Fit `support`, or open a saved or exported classifier."""
    if support:
        images = open_support(support)
        _check_apart(images, support, queries)
        return fit_classifier(model, images, options)
    if is_saved_classifier(model):
        return open_classifier(Path(model), options)
    if file := find_single_file(model):
        return _open_single_file(file, options)
    raise InputError(
        f"{model} is not a saved or exported classifier. If it is a model, pass --support DIR, a folder "
        "that has a folder of images for each class"
    )


def print_predictions(
    classifier: Classifier,
    paths: list[Path],
    style: str,
    top: int,
    report: Path | None,
    sort_into: Path | None,
) -> None:
    """Print a "table", "json" or "csv". Bad images are named on stderr, and raise an error at the end."""
    top = min(top, len(classifier.classes))
    sorter = Sorter(sort_into, classifier.classes) if sort_into else None
    sheet, failed = ContactSheet(classifier), 0
    if not (total := sum(1 for _ in _queries(paths, sorter))):
        raise InputError(
            f"all of these images are in the class folders of {sort_into}: sort into another folder"
        )

    def complain(failure: Failure) -> None:
        nonlocal failed
        failed += 1
        sheet.add(failure)
        note(printable(failure.message), True)

    images = _queries(paths, sorter)
    if isinstance(classifier, SingleFile) or top:
        answers = classifier.stream(images, on_error=complain, top=top)
    else:
        answers = (Ranking(prediction, []) for prediction in classifier.stream(images, on_error=complain))

    def rows() -> Iterator[Ranking]:
        # On a terminal the rows themselves show progress.
        with track("Labelling", total, not sys.stdout.isatty()) as advance:
            for prediction, nearest in answers:
                sheet.add(prediction)
                if sorter and prediction.path:
                    sorter.add(Path(prediction.path), prediction.label)
                yield Ranking(prediction, nearest)
                advance(1)

    styles = {
        "table": table_lines(rows(), classifier.classes, top),
        "json": json_lines(rows()),
        "csv": csv_lines(rows(), top),
    }
    for line in styles[style]:
        print(line)
    if sorter:
        note(printable(str(sorter)), True)
    if report:
        sheet.write(report)
    if failed:
        raise InputError(f"{failed:,} of {total:,} images could not be read, and have no answer")


def _queries(paths: list[Path], sorter: Sorter | None) -> Iterator[ImageSource]:
    """The images of files, folders, archives and lists, but not the copies that sorting makes among them."""
    images = chain(*map(each_image, paths))
    return (image for image in images if not (sorter and sorter.holds(Path(str(image)))))


def _open_single_file(file: Path, options: Options) -> SingleFile:
    for name in ("keep", "known", "unknown", "adapt", "image_size", "precision"):
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name.replace('_', '-')} cannot change {file}, which is finished: give a --threshold, "
                "or export the classifier again"
            )
    classifier = SingleFile(file, options.device, options.threshold)
    note(classifier.describe_threshold(), True)
    return classifier


def _check_apart(images: ImageSet, support: Path, queries: list[Path]) -> None:
    """A `--support` one level too high makes the folder of queries one of the classes."""
    own = {Path(source).resolve() for source in images.sources() if is_path(source)}
    for path in queries:
        if all(is_path(image) and Path(image).resolve() in own for image in each_image(path)):
            raise InputError(
                f"{path} is part of the support set {support}, so it would be matched with itself: give "
                "--support the folder that holds only your class folders, and label other images"
            )
