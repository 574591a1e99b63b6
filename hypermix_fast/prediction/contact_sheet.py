"""One HTML page of thumbnails: the closest calls, doubtful support images, the unknowns and each class."""

import heapq
from collections import Counter

import numpy as np

from hypermix_fast.common.files import StrPath
from hypermix_fast.data import Failure
from hypermix_fast.prediction.classifier import FewShotClassifier, Prediction
from hypermix_fast.prediction.page import (
    CLASS_IMAGES,
    Card,
    class_index,
    document,
    pictures,
    section,
    text,
    write_page,
)
from hypermix_fast.prediction.single_file import SingleFile
from hypermix_fast.prediction.text import UNKNOWN

SECTION_IMAGES = 60
_SUPPORT_SHOWN = 3


class _Closest:
    """Counts predictions, and keeps the `limit` nearest to the threshold."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self._heap: list[tuple[float, int, Prediction]] = []

    def add(self, prediction: Prediction, distance: float) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < self.limit else heapq.heappushpop
        push(self._heap, (-distance, -self.count, prediction))

    def cards(self) -> list[Card]:
        return [
            Card(path or "", UNKNOWN, f"{score:.3f}, nearest {best}")
            if label is None
            else Card(path or "", label, f"{score:.3f}")
            for *_, (path, label, best, score) in sorted(self._heap, reverse=True)
        ]


class ContactSheet:
    """Collects predictions for a page of thumbnails. Memory and the page stay bounded for any number.

    Args:
        classifier: The fitted classifier that makes the predictions.
    """

    def __init__(self, classifier: FewShotClassifier | SingleFile) -> None:
        self.classifier = classifier
        share = int(np.clip(CLASS_IMAGES // len(classifier.classes), 1, SECTION_IMAGES))
        self._closest, self._unknown = _Closest(SECTION_IMAGES), _Closest(SECTION_IMAGES)
        self._classes = {name: _Closest(share) for name in classifier.classes}
        self._failures: list[str] = []
        self._failed = 0
        self._resize = (classifier if isinstance(classifier, SingleFile) else classifier.engine).resize

    def add(self, result: Prediction | Failure) -> None:
        """Count one image, and keep it if the page may show it.

        Args:
            result: Its prediction, or the reason why it could not be read.
        """
        if isinstance(result, Failure):
            self._failed += 1
            if len(self._failures) < SECTION_IMAGES:
                self._failures.append(f"{result.name}: {result.reason}")
            return
        threshold = self.classifier.threshold
        # With no threshold to be near, the lowest scores are the least sure.
        distance = abs(result.score - threshold) if np.isfinite(threshold) else result.score
        self._closest.add(result, distance)
        if result.label is None:
            self._unknown.add(result, distance)
        else:  # The classifier may have gained this class since the sheet was begun.
            self._classes.setdefault(result.label, _Closest(1)).add(result, distance)

    def write(self, path: StrPath) -> None:
        """Write the page. It may replace an earlier contact sheet or report, but no other file.

        Args:
            path: The HTML file to write.
        """
        write_page(path, self.html())

    def html(self) -> str:
        """The page as text."""
        classifier, total, unknown = self.classifier, self._closest.count, self._unknown.count
        largest = dict(
            Counter({name: g.count for name, g in self._classes.items()}).most_common(CLASS_IMAGES)
        )
        shown = [(f"class-{i}", name) for i, name in enumerate(self._classes) if name in largest]
        hidden = len(self._classes) - len(shown)
        counts = [(anchor, name, f"{largest[name]:,}") for anchor, name in shown]
        parts = [
            f"<p>Images: {total:,}. Labelled: {total - unknown:,}. Unknown, with a score below "
            f"{classifier.threshold:.3f}: {unknown:,}.</p>",
            class_index([("unknown", UNKNOWN, f"{unknown:,}"), *counts]),
            f"<p>Not shown: the {hidden:,} classes with the fewest images.</p>" if hidden else "",
            f"<p>The threshold was {text(classifier.threshold_origin)}.</p>",
            "<p>Each section starts nearest to the threshold. Support images have a blue frame. "
            "Pictures are fitted to a square as the model sees them.</p>",
            self._section("Closest calls", self._closest),
            self._suspects(),
            self._unreadable(),
            self._section("Unknown", self._unknown, "unknown"),
            *(self._section(f"Class {name}", self._classes[name], anchor, name) for anchor, name in shown),
        ]
        return document("Predictions", parts)

    def _section(self, title: str, group: _Closest, anchor: str = "", name: str | None = None) -> str:
        classifier, cards, support = self.classifier, group.cards(), []
        if isinstance(classifier, FewShotClassifier) and name in (classes := classifier.classes):
            rows = np.flatnonzero(classifier.labels == classes.index(name))[
                : min(_SUPPORT_SHOWN, group.limit)
            ]
            names = classifier.names
            support = [Card(names[row], name, "support", "support") for row in rows]
        return section(title, group.count, len(cards), pictures(support + cards, self._resize), anchor)

    def _suspects(self) -> str:
        if isinstance(self.classifier, SingleFile) or not (suspects := self.classifier.suspects()):
            return ""
        cards = [
            Card(name, label, "fits no class" if other is None else f"looks like {other}", "support")
            for _, name, label, other in suspects[:SECTION_IMAGES]
        ]
        title = "Support images that look mislabelled"
        return section(title, len(suspects), len(cards), pictures(cards, self._resize))

    def _unreadable(self) -> str:
        items = "".join(f"<li>{text(line)}</li>" for line in self._failures)
        return (
            section("Not readable", self._failed, len(self._failures), f"<ul>{items}</ul>") if items else ""
        )
