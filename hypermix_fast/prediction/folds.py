"""Splitting a support set for cross-validation, so that the photos of one sitting are held out together.

Photos of one object in one place and light are far more alike than new photos will be. Scored against one
another, they would set the threshold too high. The constants were chosen on validation classes.
"""

from itertools import pairwise

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.prediction.adaptation import unit

FOLDS = 5
NEVER = -1  # the fold of a class's only image

# Photos are related if their squared distance is under _NEAR * count ** -_CROWDING of their class's mean.
# The limit falls with the count, because more photos have more near pairs by accident.
_NEAR, _CROWDING = 0.8, 0.125
_NOISY = 0.16  # If the log distances of unrelated images vary more than this, a near pair is no sign.
_MOST = 0.75
_BLOCK = 500  # A larger class is searched in blocks, as the search is quadratic.


def assign_folds(features: Floats, labels: Indices) -> Indices:
    """Each image's fold. No fold holds all of a class."""
    directions, folds, dealt = unit(features), np.full(len(labels), NEVER), 0
    classes = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    has_sittings = _noise([directions[rows[:8]] for rows in classes[:50]]) < _NOISY
    for rows in (rows for rows in classes if len(rows) > 1):
        for block in np.array_split(rows, -(-len(rows) // _BLOCK)):
            groups = _sittings(directions[block]) if has_sittings else np.arange(len(block))
            folds[block] = (dealt + groups) % FOLDS
            dealt += groups.max() + 1
    return folds


def _noise(classes: list[Floats]) -> float:
    """How much the log distances between the images of two classes vary. Simple images vary the most."""
    spreads = [np.log((2 - 2 * one @ other.T).clip(1e-9)).std() for one, other in pairwise(classes)]
    return float(np.mean(spreads)) if spreads else 0.0


def _sittings(directions: Floats) -> Indices:
    """Split one class into two or more groups of related photos."""
    count = len(directions)
    distances = 2 - 2 * directions @ directions.T
    limit = _NEAR * count**-_CROWDING * distances.sum() / (count * (count - 1))
    related, groups = (distances < limit) | np.eye(count, dtype=bool), np.arange(count)
    while not np.array_equal(groups, merged := np.where(related, groups, count).min(1)):
        groups = merged
    most = groups == np.bincount(groups).argmax()
    if most.all():
        return np.arange(count)
    if most.mean() >= _MOST:
        # A few strays made the rest of the class look alike, so the rest is split by its own distances.
        groups[most] = count + _sittings(directions[most])
    return np.unique(groups, return_inverse=True)[1]
