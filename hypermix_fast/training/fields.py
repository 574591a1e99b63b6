"""What the two settings classes share: checking, changing and recording their fields."""

from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from hypermix_fast.common.errors import InputError, check_choice

PRECISIONS = ("auto", "fp32", "bf16")

Settings = TypeVar("Settings")

_TYPES: dict[Any, str] = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def convert_fields(settings: Any) -> None:
    """Give each number, flag and text of a frozen dataclass its declared type, or refuse it."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        kind = next((kind for kind in _TYPES if field.type in (kind, kind | None)), None)
        if kind is None or (value is None and field.type != kind):
            continue
        if not _fits(value, kind):
            raise InputError(f"{field.name} must be {_TYPES[kind]}, not {value!r}")
        object.__setattr__(settings, field.name, kind(value))


def _fits(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str)
    if not isinstance(value, Real | np.bool_):
        return False
    return bool(value in (0, 1) if kind is bool else kind is float or float(value).is_integer())


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    names = [field.name for field in fields(settings)]  # type: ignore[arg-type]
    for name in changes:
        check_choice("a setting", name, names)
    return replace(settings, **changes)  # type: ignore[type-var]


def as_record(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(settings)}


def refuse_unused(changes: Mapping[str, Any], defaults: Any, reasons: Mapping[str, str]) -> None:
    """Refuse a change to a setting that this run ignores. `reasons` names those, and says why."""
    for name, reason in reasons.items():
        if name in changes and not np.array_equal(changes[name], getattr(defaults, name)):
            raise InputError(f"{name}={changes[name]!r} would have no effect, because {reason}")
