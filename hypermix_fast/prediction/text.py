"""Results as lines of a table, JSON or CSV. No file or class name can act as a command or formula."""

import json
from collections.abc import Iterable, Iterator

from hypermix_fast.common.errors import printable
from hypermix_fast.common.text import WIDEST, columns, csv_line, padded
from hypermix_fast.prediction.answers import Prediction, Ranking

UNKNOWN = "(unknown)"


def json_lines(rows: Iterable[Ranking]) -> Iterator[str]:
    for prediction, nearest in rows:
        top = [{"class": name, "probability": probability} for name, probability in nearest]
        yield json.dumps(prediction._asdict() | ({"top": top} if top else {}))


def csv_lines(rows: Iterable[Ranking], top: int = 0) -> Iterator[str]:
    """An unknown has an empty label."""
    yield ",".join([*Prediction._fields, *(f"class_{n},probability_{n}" for n in range(1, top + 1))])
    for prediction, nearest in rows:
        yield csv_line([*prediction, *(cell for pair in nearest for cell in pair)])


def table_lines(rows: Iterable[Ranking], classes: Iterable[str], top: int = 0) -> Iterator[str]:
    """The columns fit the class names, so rows can be printed as they come."""
    width = min(WIDEST, max(columns(printable(name)) for name in (UNKNOWN, *classes)))

    def line(label: str, best: str, score: str, ranks: Iterable[str], path: str) -> str:
        names, ranked = (
            [padded(name, width) for name in (label, best)],
            [padded(r, width + 5) for r in ranks],
        )
        return "  ".join([*names, f"{score:>8}", *ranked, printable(path)])

    yield line("label", "best", "score", (f"top {n}" for n in range(1, top + 1)), "path")
    for (path, label, best, score), nearest in rows:
        ranks = (f"{probability:4.0%} {name}" for name, probability in nearest)
        yield line(UNKNOWN if label is None else label, best, f"{score:.3f}", ranks, path or "")
