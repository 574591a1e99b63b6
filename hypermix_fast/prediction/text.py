"""Predictions as lines of a table, JSON or CSV. No file or class name can act as a command or formula."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator

from hypermix_fast.common.errors import printable
from hypermix_fast.prediction.classifier import Prediction

UNKNOWN = "(unknown)"

_FORMULA = re.compile(r"\s*[=+\-@]")
_WIDEST = 40


def json_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    return (json.dumps(prediction._asdict()) for prediction in predictions)


def csv_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    """An unknown has an empty label. An apostrophe goes before what a spreadsheet would run as a formula."""
    yield ",".join(Prediction._fields)
    for path, label, best, score in predictions:
        names = [printable(name or "") for name in (path, label, best)]
        line = io.StringIO()
        writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
        writer.writerow([*(f"'{name}" if _FORMULA.match(name) else name for name in names), score])
        yield line.getvalue()


def table_lines(predictions: Iterable[Prediction], classes: Iterable[str]) -> Iterator[str]:
    """The columns fit the class names, so rows can be printed as they come."""
    width = min(_WIDEST, max(_columns(printable(name)) for name in (UNKNOWN, *classes)))

    def line(label: str, best: str, score: str, path: str) -> str:
        cells = [name + " " * (width - _columns(name)) for name in map(printable, (label, best))]
        return "  ".join([*cells, f"{score:>8}", printable(path)])

    yield line("label", "best", "score", "path")
    for path, label, best, score in predictions:
        yield line(UNKNOWN if label is None else label, best, f"{score:.3f}", path or "")


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
