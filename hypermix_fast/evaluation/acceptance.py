"""FPR@90 with one threshold for a whole test, without holding all of its scores."""

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.evaluation.metrics import Estimate, count_below

TPR = 0.9

_HELD = 2**16  # Until it holds this many known scores, the band is not narrowed.
_MARGIN = 8.0  # The band's half-width, in standard errors of the threshold's rank.

Scores = tuple[Floats, NDArray[np.int32]]  # The scores in the band, and the episode of each.


class Acceptance:
    """Counts, for each episode, the queries that reach the threshold which keeps 90% of all known queries.

    That threshold is not known until the last episode, but the earlier ones show roughly where it is. So only
    the scores in a band around it are held. Those above the band are counted at once, and those below it are
    dropped. The result is exact. With `narrow=False`, the band holds everything.
    """

    def __init__(self, episodes: int, narrow: bool = True) -> None:
        self.episodes, self.limit = episodes, _HELD if narrow else np.inf
        self.low, self.high = -np.inf, np.inf
        self.known, self.unknown = _Side(episodes), _Side(episodes)
        self.done = 0

    def add(self, known: Floats, unknown: Floats) -> None:
        """The next episodes' scores, [E, K] and [E, U]."""
        self.known.add(known, self.done, self.low, self.high)
        self.unknown.add(unknown, self.done, self.low, self.high)
        self.done += len(known)
        if self.known.held > self.limit:
            self.low, self.high = self._around_threshold(_MARGIN)[0]
            for side in self.known, self.unknown:
                side.narrow(self.low, self.high)
            self.limit = max(_HELD, 2 * self.known.held)

    def result(self) -> tuple[Floats, Estimate] | None:
        """Each episode's share of unknowns accepted, and their mean. None if the band missed the threshold.

        That takes episodes whose scores drift as the test goes on, which random episodes do not.
        """
        if not 0 <= self._rank() < self.known.held:
            return None
        (low, high), between = self._around_threshold(2.0)
        scores = self.unknown.scores()[0]
        unknown_between = np.count_nonzero((scores >= low) & (scores < high))
        slope = unknown_between / max(between, 1)
        threshold = self._around_threshold(0.0)[0][0]
        accepted, kept = self.unknown.reaching(threshold), self.known.reaching(threshold)
        # The threshold is an estimate too: if the known scores happen to be low, so is the threshold, which
        # lets more unknowns in, by the slope of the ROC curve. The interval counts both causes.
        shares = kept * -slope
        shares += accepted
        shares /= self.unknown.width
        interval = Estimate.of(shares).ci95
        np.divide(accepted, self.unknown.width, out=shares)
        return shares, Estimate(100 * float(shares.mean()), interval)

    def _rank(self) -> int:
        """The threshold's place among the held known scores, from the lowest."""
        total = self.done * self.known.width
        return count_below(total, TPR) - (total - self.known.above - self.known.held)

    def _around_threshold(self, errors: float) -> tuple[tuple[float, float], int]:
        """The held scores so many standard errors below and above the threshold, and the count between."""
        # An episode's scores rise and fall together, so each episode counts as one draw.
        margin = round(errors * self.known.width * (TPR * (1 - TPR) * self.done) ** 0.5)
        scores = self.known.scores()[0]
        ranks = np.clip([self._rank() - margin, self._rank() + margin], 0, len(scores) - 1)
        low, high = np.partition(scores, ranks)[ranks].tolist()
        return (low, high), int(np.count_nonzero((scores >= low) & (scores < high)))


class _Side:
    """The known or the unknown queries: each episode's count above the band, and the scores within it."""

    def __init__(self, episodes: int) -> None:
        self.counts = np.zeros(episodes, np.int32)
        self.parts: list[Scores] = []
        self.width = self.above = self.held = 0

    def add(self, scores: Floats, start: int, low: float, high: float) -> None:
        self.width, above = scores.shape[1], scores > high
        self.counts[start : start + len(scores)] = counts = np.einsum("eq->e", above, dtype=np.int32)
        places = np.flatnonzero((scores >= low) & ~above)
        self.parts.append((scores.ravel()[places], (start + places // self.width).astype(np.int32)))
        self.above += int(counts.sum())
        self.held += len(places)

    def scores(self) -> Scores:
        scores, episodes = map(np.concatenate, zip(*self.parts, strict=True))
        self.parts = [(scores, episodes)]
        return scores, episodes

    def narrow(self, low: float, high: float) -> None:
        scores, episodes = self.scores()
        above = scores > high
        np.add.at(self.counts, episodes[above], np.int32(1))
        inside = (scores >= low) & ~above
        self.parts = [(scores[inside], episodes[inside])]
        self.above += int(np.count_nonzero(above))
        self.held = int(np.count_nonzero(inside))

    def reaching(self, threshold: float) -> NDArray[np.int32]:
        """Each episode's count of scores at or above a threshold in the band. Call this once."""
        scores, episodes = self.scores()
        np.add.at(self.counts, episodes[scores >= threshold], np.int32(1))
        return self.counts
