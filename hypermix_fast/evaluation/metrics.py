"""Detection metrics, batched over leading axes. Known is the positive class, and scores higher."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import InputError


def auroc(known: ArrayLike, unknown: ArrayLike) -> Floats:
    """The chance that a known score beats an unknown one; a tie counts half.

    known [..., K], unknown [..., U] -> [...]
    """
    known, unknown = _checked(known, unknown)
    pairs = known.shape[-1] * unknown.shape[-1]
    result: Floats = (_wins(known, unknown) + pairs - _wins(unknown, known)) / (2 * pairs)
    return result


def fpr_at_tpr(known: ArrayLike, unknown: ArrayLike, tpr: float = 0.9) -> Floats:
    """The share of unknowns accepted at the highest threshold that keeps at least `tpr` of the known.

    known [..., K], unknown [..., U] -> [...]
    """
    if not 0 < tpr <= 1:
        raise InputError(f"tpr must be above 0 and at most 1, not {tpr}")
    known, unknown = _checked(known, unknown)
    count = known.shape[-1]
    # Comparing shares avoids the rounding in ceil(tpr * count).
    kept = np.searchsorted(np.arange(count + 1) / count, tpr)
    threshold = np.sort(known, axis=-1)[..., count - kept, None]
    result: Floats = (unknown >= threshold).mean(axis=-1)
    return result


@dataclass(frozen=True)
class Estimate:
    """A mean over episodes and the half-width of its 95% interval, in percent."""

    mean: float
    ci95: float | None  # one episode has no interval

    @classmethod
    def of(cls, fractions: Floats) -> "Estimate":
        count = len(fractions)
        spread = 196 * float(fractions.std(ddof=1, dtype=np.float64)) / count**0.5 if count > 1 else None
        return cls(100 * float(fractions.mean(dtype=np.float64)), spread)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.ci95 is None else f" ± {self.ci95:.2f}")


def _wins(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Count the pairs with first > second: a stable sort leaves ties with `first` in front."""
    count = first.shape[-1]
    order = np.argsort(np.concatenate([first, second], axis=-1), axis=-1, kind="stable")
    return np.asarray((order < count) @ np.arange(order.shape[-1]) - count * (count - 1) // 2)


def _checked(known: ArrayLike, unknown: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    known, unknown = as_array(known), as_array(unknown)
    if not known.ndim or not unknown.ndim or known.shape[:-1] != unknown.shape[:-1]:
        raise InputError(
            f"known {known.shape} and unknown {unknown.shape} must differ only in their last axis"
        )
    for name, scores in (("known", known), ("unknown", unknown)):
        if not scores.shape[-1]:
            raise InputError(f"there are no {name} scores")
        if not np.isfinite(scores).all():
            raise InputError(f"the {name} scores hold NaN or infinity")
    return known, unknown
