"""Names in tables, lists and CSV. No file or class name can act as a command or formula."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

from hypermix_fast.common.errors import printable

WIDEST = 40

_FORMULA = re.compile(r"\s*[=+\-@]")
_LISTED = 8


def csv_line(cells: Iterable[object]) -> str:
    """Text is quoted, and an apostrophe goes before what a spreadsheet would run as a formula."""
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(map(_csv_cell, cells))
    return line.getvalue()


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines, in columns."""
    widths = [
        min(WIDEST, max(columns(printable(cell)) for cell in cells)) for cells in zip(*rows, strict=True)
    ]
    return ["  ".join(map(padded, row, widths)).rstrip() for row in rows]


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


def padded(name: str, width: int) -> str:
    return printable(name) + " " * (width - columns(printable(name)))


def columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
