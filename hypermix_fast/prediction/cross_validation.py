"""What new images of the support set's classes will score, estimated from the support set alone.

Each support image is scored against the others. That score is too low, because its class is then one image
short. So it is scored again with a second image left out, and the trend is extrapolated to the full class.
"""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.support import Mask
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import MAX_FOLDS, Support

MIN_SHOTS = 3  # one to score, one more to leave out, and one to score against

_ENOUGH_SCORES = 2000
_SECOND_FOLDS = 4
_GROUPS = 4
# These three were chosen on CIFAR-FS's training and validation classes.
GROWTH = 0.5  # The mean score is close to linear in shots ** -GROWTH.
_NOISE = 2.5  # Extrapolation magnifies noise, so this many times the measured noise is taken out.
_FEW = (
    5.0  # A few images that score one another spread too little. At this many, half the variance is missing.
)


def cross_validate(support: Support, unseen: Mask | None = None) -> Scores | None:
    """The scores of new images, with all classes equally likely. Only the `unseen` rows are scored.

    None if fewer than `MIN_SHOTS` of those rows are in classes that have `MIN_SHOTS` images.
    """
    large = support.sizes >= MIN_SHOTS
    usable = large[support.labels] & (True if unseen is None else unseen)
    if usable.sum() < MIN_SHOTS:
        return None
    rows, scores = _full_size_scores(support, usable)
    labels = support.labels[rows]
    weights = 1 / np.bincount(labels)[labels] / len(np.unique(labels))
    count = 1 / np.square(weights).sum()
    groups = [(scores, large.mean())]
    # A class of one or two images cannot test itself, so the larger classes stand in, cut down to its size.
    for shots in range(1, MIN_SHOTS):
        if share := np.mean(support.sizes == shots):
            groups.append((_cut_down_scores(support, rows, shots), share))
    return Scores(
        np.concatenate([_widened(part, weights, count) for part, _ in groups]),
        np.concatenate([weights * share for _, share in groups]),
        count,
    )


def _full_size_scores(support: Support, usable: Mask) -> tuple[Indices, Floats]:
    """Some or all of the usable rows, and what each would score as a new image of its full class."""
    sizes, folds = support.sizes[support.labels], support.folds()
    numbers, counts = np.unique(folds[usable], return_counts=True)
    tested = numbers[: 1 + np.searchsorted(np.cumsum(counts), _ENOUGH_SCORES), None]
    large = sizes >= MIN_SHOTS
    left_out = (folds == tested) & large
    asked = left_out & usable
    rows = np.nonzero(asked)[1]
    once = support.held_out(~left_out, asked)

    fold_count = np.minimum(sizes, MAX_FOLDS)
    shifts = range(1, min(_SECOND_FOLDS + 1, fold_count.max()))
    fewer = [left_out | (support.folds(shift) == tested) & large for shift in shifts]
    twice = support.held_out(~np.concatenate(fewer), np.tile(asked, (len(fewer), 1)))
    twice = twice.reshape(len(fewer), -1).astype(np.float64)

    whole = sizes[rows].astype(np.float64)
    fold_size = whole / fold_count[rows]

    def last_step(power: float) -> Floats:
        """The step from one fold short to the full class, as a share of the step before it."""
        at = [(whole - missing * fold_size) ** -power for missing in range(3)]
        return np.asarray((at[1] - at[0]) / (at[2] - at[1]))

    scores = once + last_step(GROWTH) * (once - twice.mean(0))
    # The noise of a class's mean falls as 1 / shots, and `twice` shows how much noise one fold adds.
    excess, spread = np.mean(last_step(1) * twice.var(0)), scores.var()
    shrink = np.sqrt(spread / (spread + _NOISE * excess)) if spread else 1.0
    return rows, scores.mean() + shrink * (scores - scores.mean())


def _cut_down_scores(support: Support, rows: Indices, shots: int) -> Floats:
    """The score of each of `rows` against only `shots` other images of its class."""
    sizes, folds = support.sizes[support.labels], support.folds()
    # One group of classes is cut down at a time, so that most of the other classes keep their size.
    groups = np.cumsum(support.sizes >= MIN_SHOTS)[support.labels] % _GROUPS
    tested, cut = np.unique(np.stack([folds[rows], groups[rows]]), axis=1)[..., None]
    chosen = (groups == cut) & (sizes >= MIN_SHOTS)
    asked = chosen & (folds == tested)
    kept = ~chosen | ((support.places - tested - 1) % sizes < shots)
    scores = np.empty(len(sizes))
    scores[np.nonzero(asked)[1]] = support.held_out(kept, asked)
    return scores[rows]


def _widened(scores: Floats, weights: Floats, count: float) -> Floats:
    mean = weights @ scores
    return np.asarray(mean + np.sqrt(1 + (_FEW / count) ** 2) * (scores - mean))
