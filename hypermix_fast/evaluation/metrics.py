"""Detection metrics, batched over leading axes. Known is the positive class, and scores higher."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import InputError

_FEW_PAIRS = 127  # The most that an int8 can count.


def auroc(known: ArrayLike, unknown: ArrayLike) -> Floats:
    """The probability that a known score beats an unknown one, where a tie counts half: [...].

    Args:
        known: The known queries' scores [..., K]. Higher means more likely known.
        unknown: The unknown queries' scores [..., U].
    """
    known, unknown = _checked(known, unknown)
    pairs = known.shape[-1] * unknown.shape[-1]
    if pairs <= _FEW_PAIRS:
        # With the episodes along the last axis, comparing every pair uses the vector units.
        first, second = (np.ascontiguousarray(np.moveaxis(scores, -1, 0)) for scores in (known, unknown))
        signs = (first[:, None] > second).view(np.int8) - (first[:, None] < second).view(np.int8)
        lead = signs.sum((0, 1), dtype=np.int8).astype(np.int64)
    else:
        lead = _wins(known, unknown) - _wins(unknown, known)
    result: Floats = (lead + pairs) / (2 * pairs)
    return result


def fpr_at_tpr(known: ArrayLike, unknown: ArrayLike, tpr: float = 0.9) -> Floats:
    """The share of unknowns accepted at the highest threshold that keeps at least `tpr` of the known: [...].

    Each row of the leading axes gets a threshold of its own. One that is set on a few scores keeps fewer new
    images than `tpr`, so flatten the scores of small episodes into one row, as `evaluate` does.

    Args:
        known: The known queries' scores [..., K]. Higher means more likely known.
        unknown: The unknown queries' scores [..., U].
        tpr: The share of known queries to keep.
    """
    if not 0 < tpr <= 1:
        raise InputError(f"tpr must be above 0 and at most 1, not {tpr}")
    known, unknown = _checked(known, unknown)
    threshold = np.sort(known, axis=-1)[..., count_below(known.shape[-1], tpr), None]
    result: Floats = (unknown >= threshold).mean(axis=-1)
    return result


def aupr(known: ArrayLike, unknown: ArrayLike) -> Floats:
    """The area under the precision-recall curve, as scikit-learn's average precision: [...].

    Known is the positive class. For unknown as the positive class, call `aupr(-unknown, -known)`.

    Args:
        known: The known queries' scores [..., K]. Higher means more likely known.
        unknown: The unknown queries' scores [..., U].
    """
    known, unknown = _checked(known, unknown)
    # A stable sort puts a known score before the unknown ones that it ties with, so a threshold at that
    # score accepts them all. Known scores that tie share the threshold of the first.
    ranked, count = np.sort(known, axis=-1), known.shape[-1]
    order = np.argsort(np.concatenate([ranked, unknown], axis=-1), axis=-1, kind="stable")
    places = np.nonzero(order < count)[-1].reshape(ranked.shape)
    is_new = np.diff(ranked, axis=-1, prepend=ranked[..., :1]) != 0
    first = np.maximum.accumulate(is_new * np.arange(count), axis=-1)
    accepted = order.shape[-1] - np.take_along_axis(places, first, axis=-1)
    result: Floats = ((count - first) / accepted).mean(axis=-1)
    return result


def oscr(known: ArrayLike, unknown: ArrayLike, correct: ArrayLike) -> Floats:
    """The area under the open-set classification rate curve (Dhamija et al., 2018): [...].

    It is the probability that a known query is classified rightly and also outscores an unknown one, where a
    tie counts half.

    Args:
        known: The known queries' scores [..., K]. Higher means more likely known.
        unknown: The unknown queries' scores [..., U].
        correct: Whether each known query was classified rightly [..., K].
    """
    known, unknown = (scores.astype(np.float64) for scores in _checked(known, unknown))
    if (correct := as_array(correct)).shape != known.shape or not np.isin(correct, (0, 1)).all():
        raise InputError(f"correct must hold True or False for each known score, in shape {known.shape}")
    return auroc(np.where(correct, known, np.finfo(np.float64).min), unknown)


def count_below(count: int, tpr: float) -> int:
    """How many of `count` known scores may lie below a threshold that keeps at least `tpr` of them."""
    # Comparing shares avoids the rounding in ceil(tpr * count).
    return count - bisect_left(range(count + 1), tpr, key=lambda kept: kept / count)


@dataclass(frozen=True)
class Estimate:
    """A mean over episodes and the half-width of its 95% interval, in percent."""

    mean: float
    ci95: float | None  # one episode has no interval

    @classmethod
    def of(cls, fractions: Floats) -> "Estimate":
        count, mean = len(fractions), fractions.mean(dtype=np.float64)
        # In parts, as `std` would copy all of a long test's values.
        squares = sum(np.square(part - mean).sum() for part in np.array_split(fractions, 1 + count // 2**16))
        spread = 196 * float(squares / (count - 1) / count) ** 0.5 if count > 1 else None
        return cls(100 * float(mean), spread)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.ci95 is None else f" ± {self.ci95:.2f}")


def paired_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """`first` minus `second`, from their fractions on the same episodes.

    An episode that is hard for one is mostly hard for both, so the interval is far tighter than their own.
    """
    return Estimate.of(np.subtract(first, second))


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
