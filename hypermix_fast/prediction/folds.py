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
_NEAR, _CROWDING = 0.72, 0.07
_NOISY = 0.16  # If the log distances of unrelated images vary more than this, a near pair is no sign.
_STRAY = 0.75  # A pair is left out of the mean if it is this share as far apart as two classes usually are.
_MOST = 0.85
_BLOCK = 500  # A larger class is searched in blocks, as the search is quadratic.


def assign_folds(features: Floats, labels: Indices) -> Indices:
    """Each image's fold. No fold holds all of a class."""
    directions, folds, dealt = unit(features), np.full(len(labels), NEVER), 0
    # Each class is sorted along a fixed direction, so that the folds do not depend on the order of its files.
    order = np.lexsort([directions @ np.cos(np.arange(features.shape[1])), labels])
    classes = np.split(order, np.cumsum(np.bincount(labels))[:-1])
    samples = [directions[rows[:: -(-len(rows) // 8)]] for rows in classes[:50]]
    between = [(2 - 2 * one @ other.T).clip(1e-9) for one, other in pairwise(samples)]
    has_sittings = not between or np.mean([np.log(part).std() for part in between]) < _NOISY
    far = _STRAY * float(np.median([part.mean() for part in between])) if between else np.inf
    for rows in (rows for rows in classes if len(rows) > 1):
        for block in np.array_split(rows, -(-len(rows) // _BLOCK)):
            groups = _sittings(directions[block], far) if has_sittings else np.arange(len(block))
            folds[block] = (dealt + groups) % FOLDS
            dealt += groups.max() + 1
    return folds


def _sittings(directions: Floats, far: float) -> Indices:
    """Split one class into two or more groups of related photos."""
    count = len(directions)
    distances = 2 - 2 * directions @ directions.T
    # A mislabelled photo would raise the mean, and make all of the others look like one sitting.
    usual = distances[(distances < far) & ~np.eye(count, dtype=bool)]
    limit = _NEAR * count**-_CROWDING * usual.mean() if len(usual) else 0
    related, groups = (distances < limit) | np.eye(count, dtype=bool), np.arange(count)
    while not np.array_equal(groups, merged := np.where(related, groups, count).min(1)):
        groups = merged
    most = groups == np.bincount(groups).argmax()
    if most.all():
        return np.arange(count)
    if most.mean() >= _MOST:
        # A few strays made the rest of the class look alike, so the rest is split by its own distances.
        groups[most] = count + _sittings(directions[most], far)
    return np.unique(groups, return_inverse=True)[1]
