"""The way in for tensors and features, to code that must run without torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError

Floats = NDArray[np.floating[Any]]


def as_array(values: Any) -> NDArray[Any]:
    """A numpy array from a sequence, an array, or a tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # numpy has no bfloat16.
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    return np.asarray(values)


def check_finite(features: Floats, names: Callable[[Any], list[str]] | None = None) -> None:
    """Refuse NaN and infinity in features [n, D]. `names(rows)` says where those rows came from."""
    bad = np.flatnonzero(~np.isfinite(features).all(axis=-1))
    if len(bad):
        where = names(bad[:1])[0] if names else f"row {bad[0]}"
        raise InputError(f"the features of {where} are NaN or infinite ({len(bad):,} in all)")
