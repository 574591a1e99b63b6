"""A threshold from further examples: images of the classes, and images of none of them."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.identity import has_fixed_camera
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import Mask
from hypermix_fast.prediction.examples import Examples
from hypermix_fast.prediction.scores import Scores

# Two different pictures' hashes match far less often than this, so more matches than this are real copies.
_FALSE_MATCHES = 1e-4


class Calibration(NamedTuple):
    """What a calibrated threshold does on the examples that it was calibrated on.

    Args:
        threshold: Lower scores are unknown.
        kept: The share of the known examples that reach it.
        rejected: The share of the unknown examples that do not, or None if there were none.
    """

    threshold: float
    kept: float
    rejected: float | None

    def __str__(self) -> str:
        rejected = "" if self.rejected is None else f" and rejects {self.rejected:.0%} of the unknown ones"
        return f"keeps {self.kept:.0%} of the known examples{rejected}"


def usable_examples(
    engine: Engine, support: Examples, examples: Examples, kind: str, opposite: Examples | None
) -> tuple[Floats, str]:
    """The features of the "known" or "unknown" examples that are new pictures, and a remark on the others.

    `opposite` holds the examples of the other kind.
    """
    problem = "is in the support set, so it scores too high to calibrate on: use other images"
    copies = shared(examples, support, problem)
    if opposite:
        copies |= shared(examples, opposite, "is among both the known and the unknown examples: remove one")
    if kind == "known":
        copies |= examples.bursts_of(support)
    trained = examples.seen_by(engine)
    rows = examples.distinct[~(copies | trained)[examples.distinct]]
    repeats = len(copies) - len(rows) - trained.sum()
    counts = {"that the model trained on": trained.sum(), "that repeat another picture": repeats}
    reasons = " and ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    if not len(rows):
        raise InputError(
            f"no {kind} example is left to calibrate on, without the {reasons}: use other images"
        )
    return examples.features[rows], f". Left out of the {kind} examples: {reasons}" if reasons else ""


def shared(examples: Examples, others: Examples, problem: str) -> Mask:
    """The examples that are among `others`. They are refused, unless a false match could explain them."""
    identical, copies = examples.identical_to(others), examples.copies_of(others)
    many = copies.sum() > _FALSE_MATCHES * len(copies) * len(others.names)
    if identical.any() or (many and not has_fixed_camera(others.hashes, others.labels)):
        raise InputError(f"{examples.names[(identical if identical.any() else copies).argmax()]} {problem}")
    return copies


def calibrate_scores(known: Floats, unknown: Floats | None, keep: float | None) -> Calibration:
    """Keep the share `keep` of the known scores. With None, maximise the shares kept plus rejected."""
    if keep is None:
        assert unknown is not None
        threshold = _best_split(known, unknown)
    elif keep == 1:
        threshold = -np.inf
    elif len(known) < 2:
        raise InputError("one known picture cannot show how much their scores vary: give several")
    else:
        threshold = Scores.of(known).threshold(keep)
    rejected = None if unknown is None else float(np.mean(unknown.astype(np.float64) < threshold))
    return Calibration(threshold, float(np.mean(known.astype(np.float64) >= threshold)), rejected)


def _best_split(known: Floats, unknown: Floats) -> float:
    """The best threshold halfway between two scores. Of equally good ones, the lowest."""
    values = np.unique(np.concatenate([known, unknown])).astype(np.float64)
    splits = (values[1:] + values[:-1]) / 2
    lost, rejected = (np.searchsorted(np.sort(scores), splits) for scores in (known, unknown))
    gains = rejected * len(known) - lost * len(unknown)
    if not (gains > 0).any():
        raise InputError("the known examples score no higher than the unknown ones: are the two swapped?")
    return float(splits[gains.argmax()])
