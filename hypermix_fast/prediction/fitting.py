"""From the command line's options to a classifier: a new one, or a saved one with changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.progress import note
from hypermix_fast.data import ImageSet, each_image
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.measuring import spelling
from hypermix_fast.prediction.threshold import check_threshold_options


@dataclass(frozen=True)
class Options:
    """What `fit` and `predict` share. Mistakes in them are refused here, before a model loads."""

    keep: float | None = None
    threshold: float | None = None
    known: Path | None = None
    unknown: Path | None = None
    adapt: bool | None = None
    image_size: int | None = None
    precision: str | None = None
    device: str = "auto"
    cache: bool = True

    def __post_init__(self) -> None:
        check_threshold_options(self.keep, self.threshold)
        if self.threshold is not None and self.known:
            raise InputError(
                "--threshold cannot go with --known, which calibrates one: give only one of them"
            )
        for path in filter(None, (self.known, self.unknown)):
            each_image(path)


def fit_classifier(model: str, images: ImageSet, options: Options) -> FewShotClassifier:
    classifier = FewShotClassifier(
        model,
        device=options.device,
        image_size=options.image_size,
        precision=options.precision,
        cache=options.cache,
        progress=True,
    )
    if options.known:
        classifier.fit(images, keep=1, adapt=options.adapt)
        classifier.calibrate(options.known, options.unknown, keep=options.keep)
    else:
        classifier.fit(
            images,
            keep=options.keep,
            threshold=options.threshold,
            adapt=options.adapt,
            unknown=options.unknown,
        )
    # `fit` has already described a threshold that it estimated.
    note(classifier.describe_threshold(), classifier.threshold_source in ("given", "calibrated"))
    return classifier


def open_classifier(
    folder: Path, options: Options, more: ImageSet | None = None, remove: Sequence[str] = ()
) -> FewShotClassifier:
    """Load a saved classifier, remove classes or photos, add `more`, and apply the options."""
    classifier = FewShotClassifier.load(
        folder, device=options.device, precision=options.precision, cache=options.cache, progress=True
    )
    if options.image_size not in (None, size := classifier.engine.image_size):
        raise InputError(f"this classifier was fitted at {size} px: for another size, fit its photos again")
    for name in remove:
        if name in classifier.classes or not Path(name).suffix:
            classifier.remove_class(name)
        else:  # An export knows its photos as class/file, and not by their paths.
            classifier.remove_example(classifier.names.index(name) if name in classifier.names else name)
    if more:
        _check_spellings(more.classes, classifier.classes)
        classifier.add(more)
    # This comes before the unknown examples, as it decides which score they work on.
    keep = None if options.known else options.keep
    if (keep, options.threshold, options.adapt) != (None, None, None):
        classifier.set_threshold(options.threshold, keep=keep, adapt=options.adapt)
    if options.known:
        classifier.calibrate(options.known, options.unknown, keep=options.keep)
    elif options.unknown:
        classifier.add(unknown=options.unknown)
    note(classifier.describe_threshold(), True)
    return classifier


def _check_spellings(folders: Sequence[str], classes: Sequence[str]) -> None:
    spelt = {spelling(name): name for name in classes}
    for folder in sorted({*folders} - {*classes}):
        if name := spelt.get(spelling(folder)):
            raise InputError(
                f"the folder {folder!r} and the class {name!r} differ only by case or spacing: give the "
                "folder the class's name, or a name that differs more"
            )
