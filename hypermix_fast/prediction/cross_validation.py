"""What new images of the support set's classes will score, estimated from the support set alone."""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.support import Mask
from hypermix_fast.prediction.folds import FOLDS
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import Support

MIN_SHOTS = 3  # With fewer, the images that are left when one is held out score far lower than all do.
# A held-out image scores too low, as its class is then smaller: by this many standard deviations, divided by
# the number of shots. It was chosen on validation classes.
_SHORTFALL = 0.8


def cross_validate(support: Support, unseen: Mask | None = None) -> Scores | None:
    """The scores of new images, with all classes equally likely. Only the `unseen` rows are scored.

    None if fewer than `MIN_SHOTS` of those rows are in classes that have `MIN_SHOTS` images.
    """
    large = support.sizes >= MIN_SHOTS
    usable = large[support.labels] & (True if unseen is None else unseen)
    if usable.sum() < MIN_SHOTS:
        return None
    assert support.tested
    chosen = usable[support.tested.rows]
    rows = support.tested.rows[chosen]
    labels = support.labels[rows]
    weights = 1 / np.bincount(labels)[labels] / len(np.unique(labels))
    held_out = support.tested.scores[chosen]
    groups = [(held_out + _SHORTFALL * held_out.std() / support.sizes[labels], large.mean())]
    # A class of one or two images cannot test itself, so the larger classes stand in, cut down to its size.
    for shots in range(1, MIN_SHOTS):
        if share := np.mean(support.sizes == shots):
            groups.append((_cut_down_scores(support, rows, shots), share))
    return Scores(
        np.concatenate([scores for scores, _ in groups]),
        np.concatenate([weights * share for _, share in groups]),
        1 / np.square(weights).sum(),
    )


def _cut_down_scores(support: Support, rows: Indices, shots: int) -> Floats:
    """The score of each of `rows` against only `shots` other images of its class."""
    labels, scores = support.labels, np.empty(len(support.labels))
    large, wanted = support.sizes >= MIN_SHOTS, np.isin(np.arange(len(labels)), rows)
    # Half of the classes are cut down at a time, so that the others keep their size.
    halves = np.cumsum(large)[labels] % 2
    for fold, half in np.unique(np.stack([support.folds[rows], halves[rows]]), axis=1).T:
        cut, held = large[labels] & (halves == half), support.folds == fold
        # Each class keeps the images of the folds that follow this one.
        places = support.places((support.folds - fold - 1) % FOLDS)
        for part in support.test(~cut | (places < shots) & ~held, cut & held & wanted):
            scores[part.rows] = part.scores
    return scores[rows]
