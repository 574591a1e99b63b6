"""One HTML page of thumbnails: the closest calls, doubtful support images, the unknowns and each class."""

import base64
import heapq
import html
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from hypermix_fast.common.errors import printable
from hypermix_fast.common.files import StrPath, atomic
from hypermix_fast.data import Failure
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.reading import describe
from hypermix_fast.prediction.classifier import FewShotClassifier, Prediction
from hypermix_fast.prediction.text import UNKNOWN

SECTION_IMAGES = 60
CLASS_IMAGES = 2000  # shared among the classes
_SIDE = 112
_SUPPORT_SHOWN = 3

_STYLE = """
:root { color-scheme: light dark; font: 14px/1.35 system-ui, sans-serif }
body { margin: 1.5rem }
h2 { margin: 1.5rem 0 .2rem; font-size: 1.1rem }
h2, p, figcaption, li { overflow-wrap: anywhere }
p { margin: .2rem 0 .5rem }
div { display: flex; flex-wrap: wrap; gap: .6rem }
figure { margin: 0; width: 112px; font-size: 12px }
img { display: block; box-sizing: border-box; width: 112px; height: 112px }
.support img { border: 3px solid #2a7de1 }
small { display: block; opacity: .75 }
"""


class _Closest:
    """Counts predictions, and keeps the `limit` nearest to the threshold."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self._heap: list[tuple[float, int, Prediction]] = []

    def add(self, prediction: Prediction, distance: float) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < self.limit else heapq.heappushpop
        push(self._heap, (-distance, -self.count, prediction))

    def in_order(self) -> list[Prediction]:
        return [prediction for *_, prediction in sorted(self._heap, reverse=True)]


class ContactSheet:
    """`add` each prediction or failure, then `write`. Memory and the page stay bounded for any number."""

    def __init__(self, classifier: FewShotClassifier) -> None:
        self.classifier = classifier
        share = int(np.clip(CLASS_IMAGES // len(classifier.classes), 1, SECTION_IMAGES))
        self._closest, self._unknown = _Closest(SECTION_IMAGES), _Closest(SECTION_IMAGES)
        self._classes: dict[str, _Closest] = defaultdict(lambda: _Closest(share))
        self._failures: list[str] = []
        self._failed = 0

    def add(self, result: Prediction | Failure) -> None:
        if isinstance(result, Failure):
            self._failed += 1
            if len(self._failures) < SECTION_IMAGES:
                self._failures.append(
                    f"{describe(result.source, f'image {result.position}')}: {result.reason}"
                )
            return
        threshold = self.classifier.threshold
        # With no threshold to be near, the lowest scores are the least sure.
        distance = abs(result.score - threshold) if np.isfinite(threshold) else result.score
        self._closest.add(result, distance)
        (self._unknown if result.label is None else self._classes[result.label]).add(result, distance)

    def write(self, path: StrPath) -> None:
        with atomic(path) as scratch:
            scratch.write_text(self.html(), encoding="utf-8")

    def html(self) -> str:
        classifier, total, unknown = self.classifier, self._closest.count, self._unknown.count
        parts = [
            '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Predictions</title>',
            f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h1>Predictions</h1>',
            f"<p>Images: {total:,}. Labelled: {total - unknown:,}. Unknown, with a score below "
            f"{classifier.threshold:.3f}: {unknown:,}. Each section starts nearest to that threshold. "
            "Support images have a blue frame. Pictures are cropped as the model sees them.</p>",
            _section("Closest calls", total, _answers(self._closest)),
            self._suspects(),
            self._unreadable(),
            _section("Unknown", unknown, _answers(self._unknown)),
            *self._class_sections(),
        ]
        return "\n".join([*filter(None, parts), "</html>\n"])

    def _suspects(self) -> str:
        suspects = self.classifier.suspects()
        cards = [
            (name, label, "fits no class" if other is None else f"looks like {other}")
            for _, name, label, other in suspects[:SECTION_IMAGES]
        ]
        title = "Support images that look mislabelled"
        return _section(title, len(suspects), _figures(cards, "support")) if suspects else ""

    def _unreadable(self) -> str:
        items = [f"<li>{_text(line)}</li>" for line in self._failures]
        return _section("Not readable", self._failed, items, "ul") if items else ""

    def _class_sections(self) -> Iterable[str]:
        """The classes that got the most images, if there are too many to show."""
        classifier = self.classifier
        classes, names = classifier.classes, classifier.names
        counts = Counter({name: self._classes[name].count for name in classes})
        shown = dict(counts.most_common(CLASS_IMAGES))
        for label, name in enumerate(classes):
            if name in shown:
                group = self._classes[name]
                rows = np.flatnonzero(classifier.labels == label)[: min(_SUPPORT_SHOWN, group.limit)]
                support = _figures([(names[row], name, "support") for row in rows], "support")
                yield _section(f"Class {name}", group.count, _answers(group), before=support)
        if hidden := len(classes) - len(shown):
            yield f"<p>Not shown: the {hidden:,} classes with the fewest images.</p>"


def _section(title: str, count: int, items: list[str], tag: str = "div", before: Iterable[str] = ()) -> str:
    cut = f"<p>The first {len(items):,} are shown.</p>" if len(items) < count else ""
    return f"<h2><bdi>{_text(title)}</bdi> ({count:,})</h2>{cut}<{tag}>{''.join([*before, *items])}</{tag}>"


def _answers(group: _Closest) -> list[str]:
    cards = [
        (path or "", UNKNOWN, f"{score:.3f}, nearest {best}")
        if label is None
        else (path or "", label, f"{score:.3f}")
        for path, label, best, score in group.in_order()
    ]
    return _figures(cards, "query")


def _figures(cards: list[tuple[str, str, str]], kind: str) -> list[str]:
    """Cards are (path, label, remark). An image that is not a file, or no longer one, gets no thumbnail."""
    pixels, failures = read_batch([path for path, _, _ in cards], _SIDE)
    missing = {failure.position for failure in failures}
    return [
        f'<figure class="{kind}" title="{_text(path)}">{"" if row in missing else _image(pixels[row])}'
        f"<figcaption><b>{_text(label)}</b><br>{_text(remark)}<small>{_text(Path(path).name)}</small>"
        "</figcaption></figure>"
        for row, (path, label, remark) in enumerate(cards)
    ]


def _image(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=75)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'


def _text(name: str) -> str:
    return html.escape(printable(name))
