"""Measuring a classifier on labelled images. Only pictures that are new to it are judged, and each once."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.text import some_of
from hypermix_fast.data import open_support
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import find_among
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.examples import Examples
from hypermix_fast.prediction.measurement import NO_CLASS, Measurement
from hypermix_fast.prediction.page import check_page_path, write_page
from hypermix_fast.prediction.report import report_html
from hypermix_fast.prediction.text import UNKNOWN

# A hyphen after a letter joins words. Before a number alone, it is a minus sign.
_SPACING = re.compile(r"\s+|(?<=[^\W\d])[_-]+(?=\w)")


def measure(
    classifier: FewShotClassifier | StrPath, data: Any, labels: Any = None, *, report: StrPath | None = None
) -> Measurement:
    """Score a classifier on labelled images. Those whose label is not one of its classes are unknowns.

    Pictures that the classifier or its model learned from are left out, and copies count once.

    Args:
        classifier: A fitted classifier, or the folder of a saved one.
        data: A folder of class folders, any other labelled data, or images that `labels` labels.
        labels: One label for each image, or one label for all of them.
        report: An HTML file to write, with the confusion matrix, the threshold curve and the worst mistakes.
    """
    if report:
        check_page_path(report)
    images = open_support(data, labels)
    if not isinstance(classifier, FewShotClassifier):
        classifier = FewShotClassifier.load(classifier)
    classes = classifier.classes
    numbers, remarks = match_classes(images.classes, classes)
    examples = classifier.embed_examples(images)
    truth = numbers[examples.labels]
    # All unknowns are one class here, so a picture that is in two of their folders is just a copy.
    examples = replace(examples, labels=truth % (len(classes) + 1), classes=[*classes, UNKNOWN])
    examples.check_labels()
    rows, left_out = _new_pictures(classifier, examples)
    scores, best, _ = classifier.classify_features(examples.features[rows])
    names = [examples.names[row] for row in rows]
    result = Measurement(classes, names, truth[rows], best, scores, classifier.threshold, left_out, remarks)
    if report:
        write_page(report, report_html(result, classifier.engine.resize))
    return result


def match_classes(folders: Sequence[str], classes: Sequence[str]) -> tuple[Indices, list[str]]:
    """The class that each folder's name means, or NO_CLASS, with sentences that say how they were read."""
    exact = {name: label for label, name in enumerate(classes)}
    spellings = defaultdict(list)
    for name in classes:
        spellings[spelling(name)].append(name)

    def match(folder: str) -> int:
        if folder in exact:
            return exact[folder]
        # "bolt/monday" and "monday/bolt" hold bolts too. The longest part that names a class decides.
        parts = folder.split("/")
        spans = list(combinations(range(len(parts) + 1), 2))
        for length in range(len(parts), 0, -1):
            keys = {spelling("/".join(parts[start:stop])) for start, stop in spans if stop - start == length}
            found = sorted(name for key in keys for name in spellings.get(key, ()))
            if len(found) > 1:
                raise InputError(
                    f"the folder {folder!r} could mean the class {found[0]!r} or {found[1]!r}: rename it"
                )
            if found:
                return exact[found[0]]
        return NO_CLASS

    numbers = {folder: match(folder) for folder in folders}
    unknown = [folder for folder, label in numbers.items() if label == NO_CLASS]
    absent = [classes[label] for label in sorted({*exact.values()} - {*numbers.values()})]
    renamed = [
        f"{f!r} as {classes[label]!r}" for f, label in numbers.items() if label != NO_CLASS and f not in exact
    ]
    typos = [
        f"{folder!r} for {close[0]!r}"
        for folder in unknown[:100]
        if (close := difflib.get_close_matches(folder, absent, 1, 0.8))
    ]
    lists = {
        "Folders read as classes": renamed,
        "Folders counted as unknown": unknown,
        "Rename these if they are misspelt": typos,
        "Classes with no photos here": absent,
    }
    remarks = [f"{title}: {some_of(names)}." for title, names in lists.items() if names]
    return np.array(list(numbers.values())), remarks


def spelling(name: str) -> str:
    """A name without its case and spacing. A single letter keeps its case, as A and a may be two classes."""
    bare = _SPACING.sub("", unicodedata.normalize("NFC", name))
    return bare.casefold() if len(bare) > 1 else bare


def _new_pictures(classifier: FewShotClassifier, examples: Examples) -> tuple[Indices, dict[str, int]]:
    """The rows to judge, and how many others there are for each reason."""
    support, pictures = classifier.examples, examples.pictures
    reasons = {
        "that the classifier learned from": examples.copies_of(support) | examples.bursts_of(support),
        "that served as negatives or set the threshold": find_among(
            examples.hashes[:, :1], classifier.tuned_on
        ),
        "that the model trained on": examples.seen_by(classifier.engine),
    }
    reasons = {reason: np.isin(pictures, pictures[rows]) for reason, rows in reasons.items()}
    reasons["that repeat another picture"] = pictures != np.arange(len(pictures))
    new, left_out = np.ones(len(pictures), bool), {}
    for reason, rows in reasons.items():
        if count := int(np.count_nonzero(new & rows)):
            left_out[reason] = count
        new &= ~rows
    if not new.any():
        counts = " and ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        raise InputError(f"no photo is left to measure on, without the {counts}: use other photos")
    return np.flatnonzero(new), left_out
