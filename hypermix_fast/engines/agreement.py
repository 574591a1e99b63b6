"""How far a fast path's features are from those of the plain one."""

import numpy as np

from hypermix_fast.common.arrays import Floats

# A default that moves features by more than this share of their length steps aside for the plain path.
TOLERANCE = 1e-2


def feature_error(got: Floats, wanted: Floats) -> float:
    """The largest distance between matching rows of [n, D], over the wanted row's length. NaN stays NaN."""
    lengths = np.linalg.norm(wanted, axis=1).clip(1e-12)
    with np.errstate(invalid="ignore", over="ignore"):
        return float((np.linalg.norm(got - wanted, axis=1) / lengths).max())
