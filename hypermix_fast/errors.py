"""The errors that the command line prints without a traceback."""

from collections.abc import Collection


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
