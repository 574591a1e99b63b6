"""A threshold from examples that are known to be known, and known to be unknown."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.prediction.threshold import keeping


class Calibration(NamedTuple):
    """The shares of the known examples kept and of the unknown ones rejected, at the threshold."""

    threshold: float
    kept: float
    rejected: float | None

    def __str__(self) -> str:
        rejected = "" if self.rejected is None else f" and rejects {self.rejected:.0%} of the unknown ones"
        return f"keeps {self.kept:.0%} of the known examples{rejected}"


def calibrate_scores(known: Floats, unknown: Floats | None, keep: float | None) -> Calibration:
    """Aim at `keep`, or with None at the highest sum of the two shares."""
    if keep is None:
        assert unknown is not None
        threshold = _best_split(known, unknown)
    elif keep == 1:
        threshold = -np.inf
    elif len(known) < 2:
        raise InputError("one known example cannot show how their scores spread: give several")
    else:
        threshold = keeping(known, keep)
    rejected = None if unknown is None else float(np.mean(unknown.astype(np.float64) < threshold))
    return Calibration(threshold, float(np.mean(known.astype(np.float64) >= threshold)), rejected)


def _best_split(known: Floats, unknown: Floats) -> float:
    """Halfway between two scores, so that no example sits on the threshold. Ties keep more."""
    values = np.unique(np.concatenate([known, unknown])).astype(np.float64)
    splits = (values[1:] + values[:-1]) / 2
    lost, rejected = (np.searchsorted(np.sort(scores), splits) for scores in (known, unknown))
    gains = rejected * len(known) - lost * len(unknown)
    if not (gains > 0).any():
        raise InputError("the known examples score no higher than the unknown ones: are the two swapped?")
    return float(splits[gains.argmax()])
