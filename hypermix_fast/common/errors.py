"""The errors that the command line prints without a traceback."""

import re
from collections.abc import Collection

# Control characters, those that turn the direction of a line, and the bytes of an undecodable file name.
_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class HyperMixError(Exception):
    """A failure whose message names its cause."""


class InputError(HyperMixError, ValueError):
    """An argument, a file or a data set that cannot be used."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Refuse a value outside [low, high], and NaN."""
    if not low <= value <= high:
        bounds = f"at least {low:,}" if high == float("inf") else f"between {low:,} and {high:,}"
        raise InputError(f"{name} must be {bounds}, not {value:,}")


def printable(name: str) -> str:
    r"""Spell out what a terminal would obey or could not encode, as \x1b or \udcff."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], name)
