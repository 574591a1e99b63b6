"""Checking the labels that users give, in memory or in a list file."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import is_array

# What numpy and pandas make of a missing value when they turn it into text.
_MISSING_IN_MEMORY = ("", "nan", "NaN", "<NA>")
# What R, Excel and databases also write in a file. "None" is a common name for a class.
MISSING = (*_MISSING_IN_MEMORY, "NA", "N/A", "#N/A", "NULL", "null")


def checked_labels(labels: Any) -> NDArray[Any]:
    """Labels as an array [n] of whole numbers or of text."""
    if is_array(labels):
        array = as_array(labels)
    else:
        # As objects, because numpy would turn a NaN among text into the text "nan".
        array = np.array([as_array(label).tolist() if is_array(label) else label for label in labels], object)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.kind in "OUf":
        values = array.tolist()
        if missing := [row for row, label in enumerate(values) if _is_missing(label)]:
            raise InputError(
                f"label {missing[0]:,} is {values[missing[0]]!r}, and a class must be a whole number or text "
                f"that is not a missing value. Give every image a class ({len(missing):,} have none)"
            )
        array = np.asarray(values)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    if array.dtype.kind == "f" and np.isfinite(array).all() and (array == np.rint(array)).all():
        array = array.astype(np.int64)
    if array.ndim != 1 or array.dtype.kind not in "biuU":
        raise InputError(
            f"each image needs one label, a whole number or text, not {array.dtype} of shape {array.shape}"
        )
    return array


def check_spellings(names: Iterable[str], where: str = "the labels") -> None:
    """Refuse two class names that differ only by case or by spaces. Single letters, such as A and a, may."""
    seen: dict[str, str] = {}
    for name in names:
        key = " ".join(name.split())
        if (other := seen.setdefault(key.lower() if len(key) > 1 else key, name)) != name:
            raise InputError(
                f"the classes {other!r} and {name!r} in {where} differ only by case or spaces: "
                "use one spelling if they are one class, or else names that differ more"
            )


def _is_missing(label: object) -> bool:
    if isinstance(label, str):
        return label.strip() in _MISSING_IN_MEMORY
    return label != label if isinstance(label, Real) else not isinstance(label, bytes)
