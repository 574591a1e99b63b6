"""The order of names, and even samples of rows."""

import re
from collections.abc import Sequence

_DIGITS = re.compile(r"[0-9]+")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10, and is the same in every locale."""
    return _DIGITS.sub(lambda match: match[0].zfill(20), name), name


def spread(rows: Sequence[int], count: int) -> Sequence[int]:
    """At most `count` rows, evenly spaced."""
    return rows[:: (len(rows) - 1) // count + 1] if rows else rows
