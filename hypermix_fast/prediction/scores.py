"""A sample of the scores of known images, and the threshold that keeps a given share of them."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats

# Below the lowest score, the share of images is taken to fall by a factor of e in this many standard
# deviations. It was chosen on CIFAR-FS's training and validation classes.
_TAIL = 0.5


class Scores(NamedTuple):
    """`weights` sum to 1. `size` is how many independent scores of equal weight the sample is worth."""

    values: Floats
    weights: Floats
    size: float

    @staticmethod
    def of(values: Floats) -> "Scores":
        """A sample of independent scores."""
        return Scores(values, np.full(len(values), 1 / len(values)), len(values))

    def mixed(self, other: "Scores", share: float) -> "Scores":
        """The scores of images of which `share` are like those of `other`."""
        return Scores(
            np.concatenate([self.values, other.values]),
            np.concatenate([(1 - share) * self.weights, share * other.weights]),
            1 / ((1 - share) ** 2 / self.size + share**2 / other.size),
        )

    def threshold(self, keep: float) -> float:
        """The value that a new score reaches with probability `keep`.

        On average, the i-th lowest of n scores has i / (n + 1) of new scores below it. A plain quantile
        ignores that, and would keep too few.
        """
        order = np.argsort(self.values)
        values, weights = self.values[order].astype(np.float64), self.weights[order]
        below = ((np.cumsum(weights) - weights / 2) * self.size + 0.5) / (self.size + 1)
        beyond = max(0.0, np.log(below[0] / (1 - keep))) - max(0.0, np.log((1 - below[-1]) / keep))
        deviation = np.sqrt(weights @ np.square(values - weights @ values))
        return float(np.interp(1 - keep, below, values) - _TAIL * deviation * beyond)
