"""The score that a given share of known images reach, estimated from the support set alone.

Each support image is scored against the rest. Those scores are too low, because its class is then one image
short, so a second image is left out as well and the trend is carried forward to the full class.
"""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.prediction.support import MAX_FOLDS, Support

MIN_SHOTS = 3  # one to hold out, one more to leave out, and one to stay

_ENOUGH_SCORES = 2000
_SECOND_FOLDS = 4
_GROUPS = 4
# These four were chosen on CIFAR-FS's training and validation classes.
_GROWTH = 0.5  # The mean score is close to linear in shots ** -_GROWTH.
_NOISE = 2.5  # Carrying scores forward magnifies their noise, so more of it is taken out than is measured.
_FEW = 5.0  # A handful of images that score one another spread too little: by half the variance at this many.
_TAIL = 0.5  # Below the lowest score, the share of images falls by e in this many standard deviations.


def support_threshold(support: Support, keep: float) -> float | None:
    """The threshold that keeps `keep` of new images, with all classes equally likely.

    None if no class has `MIN_SHOTS` different images.
    """
    support, _ = support.without_copies()
    large = support.sizes >= MIN_SHOTS
    if not large.any():
        return None
    rows, scores = _full_size_scores(support)
    labels = support.labels[rows]
    weights = 1 / np.bincount(labels)[labels] / large.sum()
    count = 1 / np.square(weights).sum()
    groups = [(scores, large.mean())]
    # A class of one or two cannot test itself, so the larger classes stand in, cut down to its size.
    for shots in range(1, MIN_SHOTS):
        if share := np.mean(support.sizes == shots):
            groups.append((_cut_down_scores(support, rows, shots), share))
    return keeping(
        np.concatenate([_widened(part, weights, count) for part, _ in groups]),
        keep,
        np.concatenate([weights * share for _, share in groups]),
        count,
    )


def keeping(scores: Floats, keep: float, weights: Floats | None = None, count: float | None = None) -> float:
    """The value that a further score passes with probability `keep`, from `count` independent ones.

    On average the i-th lowest of n has i / (n + 1) below it, so a plain quantile would keep too few.
    """
    order = np.argsort(scores)
    values = scores[order].astype(np.float64)
    shares = np.full(len(order), 1 / len(order)) if weights is None else weights[order]
    count = count or len(order)
    below = ((np.cumsum(shares) - shares / 2) * count + 0.5) / (count + 1)
    beyond = max(0.0, np.log(below[0] / (1 - keep))) - max(0.0, np.log((1 - below[-1]) / keep))
    return float(np.interp(1 - keep, below, values) - _TAIL * np.sqrt(_variance(values, shares)) * beyond)


def _full_size_scores(support: Support) -> tuple[Indices, Floats]:
    """Some or all rows of the large classes, and what each would score if its class were whole without it."""
    sizes, folds = support.sizes[support.labels], support.folds()
    large = sizes >= MIN_SHOTS
    rounds = 1 + np.searchsorted(np.cumsum(np.bincount(folds[large]))[:-1], _ENOUGH_SCORES)
    turns = np.arange(rounds)[:, None]
    asked = (folds == turns) & large
    rows = np.nonzero(asked)[1]
    once = np.concatenate(list(support.held_out(~asked, asked)))

    # A class with too few folds for a shift would lose nothing more, so it repeats an earlier shift.
    others = np.minimum(sizes, MAX_FOLDS) - 1
    shifts = [1 + shift % others.clip(1) for shift in range(min(_SECOND_FOLDS, others.max()))]
    fewer = [asked | (support.folds(shift) == turns) & large for shift in shifts]
    scored = support.held_out(~np.concatenate(fewer), np.tile(asked, (len(fewer), 1)))
    twice = np.concatenate(list(scored)).reshape(len(fewer), -1).astype(np.float64)

    whole = sizes[rows].astype(np.float64)
    fold = whole / (others[rows] + 1)

    def last_step(power: float) -> Floats:
        """The step from one fold short to whole, as a share of the step before it."""
        at = [(whole - missing * fold) ** -power for missing in range(3)]
        return np.asarray((at[1] - at[0]) / (at[2] - at[1]))

    scores = once + last_step(_GROWTH) * (once - twice.mean(0))
    # The noise of a class's mean falls as 1 / shots, and `twice` shows how much one fold adds.
    excess, spread = np.mean(last_step(1) * twice.var(0)), scores.var()
    shrink = np.sqrt(spread / (spread + _NOISE * excess)) if spread else 1.0
    return rows, scores.mean() + shrink * (scores - scores.mean())


def _cut_down_scores(support: Support, rows: Indices, shots: int) -> Floats:
    """The score of each of `rows` against only `shots` other images of its class."""
    sizes, folds = support.sizes[support.labels], support.folds()
    # The classes take turns in groups, so that most rivals keep their size.
    groups = np.cumsum(support.sizes >= MIN_SHOTS)[support.labels] % _GROUPS
    turns, cut = np.unique(np.stack([folds[rows], groups[rows]]), axis=1)[..., None]
    chosen = (groups == cut) & (sizes >= MIN_SHOTS)
    asked = chosen & (folds == turns)
    kept = ~chosen | ((support.places - turns - 1) % sizes < shots)
    scores = np.empty(len(sizes))
    scores[np.nonzero(asked)[1]] = np.concatenate(list(support.held_out(kept, asked)))
    return scores[rows]


def _widened(scores: Floats, weights: Floats, count: float) -> Floats:
    mean = weights @ scores
    return np.asarray(mean + np.sqrt(1 + (_FEW / count) ** 2) * (scores - mean))


def _variance(values: Floats, weights: Floats) -> float:
    return float(weights @ np.square(values - weights @ values))
