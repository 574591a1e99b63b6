"""Results as lines of a table, JSON or CSV. No file or class name can act as a command or formula."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from hypermix_fast.common.errors import printable
from hypermix_fast.prediction.answers import Prediction, Ranking

UNKNOWN = "(unknown)"

_FORMULA = re.compile(r"\s*[=+\-@]")
_WIDEST = 40
_LISTED = 8


def json_lines(rows: Iterable[Ranking]) -> Iterator[str]:
    for prediction, nearest in rows:
        top = [{"class": name, "probability": probability} for name, probability in nearest]
        yield json.dumps(prediction._asdict() | ({"top": top} if top else {}))


def csv_lines(rows: Iterable[Ranking], top: int = 0) -> Iterator[str]:
    """An unknown has an empty label. An apostrophe goes before what a spreadsheet would run as a formula."""
    yield ",".join([*Prediction._fields, *(f"class_{n},probability_{n}" for n in range(1, top + 1))])
    for prediction, nearest in rows:
        line = io.StringIO()
        cells = [*prediction, *(cell for pair in nearest for cell in pair)]
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(map(_csv_cell, cells))
        yield line.getvalue()


def table_lines(rows: Iterable[Ranking], classes: Iterable[str], top: int = 0) -> Iterator[str]:
    """The columns fit the class names, so rows can be printed as they come."""
    width = min(_WIDEST, max(_columns(printable(name)) for name in (UNKNOWN, *classes)))

    def line(label: str, best: str, score: str, ranks: Iterable[str], path: str) -> str:
        names, ranked = (
            [_padded(name, width) for name in (label, best)],
            [_padded(r, width + 5) for r in ranks],
        )
        return "  ".join([*names, f"{score:>8}", *ranked, printable(path)])

    yield line("label", "best", "score", (f"top {n}" for n in range(1, top + 1)), "path")
    for (path, label, best, score), nearest in rows:
        ranks = (f"{probability:4.0%} {name}" for name, probability in nearest)
        yield line(UNKNOWN if label is None else label, best, f"{score:.3f}", ranks, path or "")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines, in columns."""
    widths = [
        min(_WIDEST, max(_columns(printable(cell)) for cell in cells)) for cells in zip(*rows, strict=True)
    ]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def listed(title: str, lines: Sequence[str]) -> list[str]:
    """The first few lines under a title, or nothing if there are none."""
    more = [f"and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)
    return [f"{title}:", *(f"  {printable(line)}" for line in [*lines[:_LISTED], *more])] if lines else []


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (
        f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    )


def _csv_cell(value: object) -> object:
    if not isinstance(value, str | None):
        return value
    name = printable(value or "")
    return f"'{name}" if _FORMULA.match(name) else name


def _padded(name: str, width: int) -> str:
    return printable(name) + " " * (width - _columns(printable(name)))


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
