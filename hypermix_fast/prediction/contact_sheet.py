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

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import StrPath, atomic, check_writable
from hypermix_fast.common.outputs import has_mark
from hypermix_fast.data import Failure
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.resizing import Resize
from hypermix_fast.prediction.classifier import FewShotClassifier, Prediction
from hypermix_fast.prediction.text import UNKNOWN

SECTION_IMAGES = 60
CLASS_IMAGES = 2000  # shared among the classes
_SIDE = 112
_SUPPORT_SHOWN = 3

# How every sheet starts, so that we can tell our own page from a user's.
_START = (
    '<html lang="en"><meta charset="utf-8"><title>Predictions</title>\n'
    '<meta name="viewport" content="width=device-width"><style>'
)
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
    """Collects predictions for a page of thumbnails. Memory and the page stay bounded for any number.

    Args:
        classifier: The fitted classifier that makes the predictions.
    """

    def __init__(self, classifier: FewShotClassifier) -> None:
        self.classifier = classifier
        share = int(np.clip(CLASS_IMAGES // len(classifier.classes), 1, SECTION_IMAGES))
        self._closest, self._unknown = _Closest(SECTION_IMAGES), _Closest(SECTION_IMAGES)
        self._classes: dict[str, _Closest] = defaultdict(lambda: _Closest(share))
        self._failures: list[str] = []
        self._failed = 0
        self._resize = Resize(_SIDE, classifier.engine.resize.rule)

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
        (self._unknown if result.label is None else self._classes[result.label]).add(result, distance)

    def write(self, path: StrPath) -> None:
        """Write the page. It may replace an earlier contact sheet, but no other file.

        Args:
            path: The HTML file to write.
        """
        check_sheet_path(Path(path))
        with atomic(path) as scratch:
            scratch.write_text(self.html(), encoding="utf-8")

    def html(self) -> str:
        """The page as text."""
        classifier, total, unknown = self.classifier, self._closest.count, self._unknown.count
        parts = [
            f"<!doctype html>\n{_START}{_STYLE}</style><h1>Predictions</h1>",
            f"<p>Images: {total:,}. Labelled: {total - unknown:,}. Unknown, with a score below "
            f"{classifier.threshold:.3f}: {unknown:,}.</p>",
            f"<p>The threshold was {_text(classifier.threshold_origin)}.</p>",
            "<p>Each section starts nearest to the threshold. Support images have a blue frame. "
            "Pictures are fitted to a square as the model sees them.</p>",
            _section("Closest calls", total, _answers(self._closest, self._resize)),
            self._suspects(),
            self._unreadable(),
            _section("Unknown", unknown, _answers(self._unknown, self._resize)),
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
        return _section(title, len(suspects), _figures(cards, "support", self._resize)) if suspects else ""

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
                support = _figures([(names[row], name, "support") for row in rows], "support", self._resize)
                yield _section(f"Class {name}", group.count, _answers(group, self._resize), before=support)
        if hidden := len(classes) - len(shown):
            yield f"<p>Not shown: the {hidden:,} classes with the fewest images.</p>"


def check_sheet_path(path: Path) -> None:
    """Refuse a place that cannot be written, and a file that is not an earlier contact sheet."""
    check_writable(path.parent)
    ours = has_mark(path, _START.replace("\n", r"\r?\n").encode())
    if path.is_dir() or (path.exists() and path.stat().st_size and not ours):
        raise InputError(f"{path} exists and is not a contact sheet: move it, or choose another name")


def _section(title: str, count: int, items: list[str], tag: str = "div", before: Iterable[str] = ()) -> str:
    cut = f"<p>The first {len(items):,} are shown.</p>" if len(items) < count else ""
    return f"<h2><bdi>{_text(title)}</bdi> ({count:,})</h2>{cut}<{tag}>{''.join([*before, *items])}</{tag}>"


def _answers(group: _Closest, resize: Resize) -> list[str]:
    cards = [
        (path or "", UNKNOWN, f"{score:.3f}, nearest {best}")
        if label is None
        else (path or "", label, f"{score:.3f}")
        for path, label, best, score in group.in_order()
    ]
    return _figures(cards, "query", resize)


def _figures(cards: list[tuple[str, str, str]], kind: str, resize: Resize) -> list[str]:
    """Cards are (path, label, remark). An image that is not a file, or no longer one, gets no thumbnail."""
    pixels, failures = read_batch([path for path, _, _ in cards], resize)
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
