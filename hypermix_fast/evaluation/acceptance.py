"""The false positive rate at one threshold for a whole test, without holding all of its scores."""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.evaluation.metrics import Estimate, count_below

_HELD = 2**16  # Until it holds this many scores, the band is not narrowed.
_MARGIN = 8.0  # The band's half-width, in standard errors of the threshold's rank.


class Acceptance:
    """Counts, for each episode, the queries that reach the threshold which keeps `tpr` of all known queries.

    That threshold is not known until the last episode, but the earlier ones show roughly where it is. So only
    the scores in a band around it are held. Those above the band are counted at once, and those below it are
    dropped. The result is exact. With `narrow=False`, the band holds everything.
    """

    def __init__(self, episodes: int, narrow: bool = True, tpr: float = 0.9) -> None:
        self.episodes, self.limit = episodes, _HELD if narrow else np.inf
        self.low, self.high = -np.inf, np.inf
        self.done, self.tpr = 0, tpr

    def add(self, known: Floats, unknown: Floats) -> None:
        """The next episodes' scores, [E, K] and [E, U]."""
        if not self.done:
            self.known, self.unknown = (_Side(self.episodes, part.shape[1]) for part in (known, unknown))
        self.known.add(known, self.done, self.low, self.high)
        self.unknown.add(unknown, self.done, self.low, self.high)
        self.done += len(known)
        if self.known.held + self.unknown.held > self.limit:
            self.low, self.high = self._around_threshold(_MARGIN)[0]
            for side in self.known, self.unknown:
                side.narrow(self.low, self.high)
            self.limit = max(_HELD, 2 * (self.known.held + self.unknown.held))

    def result(self) -> tuple[Floats, Estimate] | None:
        """Each episode's share of unknowns accepted, and their mean. None if the band missed the threshold.

        That takes episodes whose scores drift as the test goes on, which random episodes do not.
        """
        if not 0 <= self._rank() < self.known.held:
            return None
        (low, high), between = self._around_threshold(2.0)
        scores = self.unknown.scores
        slope = np.count_nonzero((scores >= low) & (scores < high)) / max(between, 1)
        threshold = self._around_threshold(0.0)[0][0]
        for side in self.known, self.unknown:
            side.narrow(threshold, np.nextafter(threshold, -np.inf))
        accepted, kept = self.unknown.counts, self.known.counts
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
        return count_below(total, self.tpr) - (total - self.known.above - self.known.held)

    def _around_threshold(self, errors: float) -> tuple[tuple[float, float], int]:
        """The held scores so many standard errors below and above the threshold, and the count between."""
        # An episode's scores rise and fall together, so each episode counts as one draw.
        margin = round(errors * self.known.width * (self.tpr * (1 - self.tpr) * self.done) ** 0.5)
        scores = self.known.scores
        ranks = np.clip([self._rank() - margin, self._rank() + margin], 0, len(scores) - 1)
        low, high = np.partition(scores, ranks)[ranks].tolist()
        return (low, high), int(np.count_nonzero((scores >= low) & (scores < high)))


class _Side:
    """The known or the unknown queries: each episode's count above the band, and the scores within it."""

    def __init__(self, episodes: int, width: int) -> None:
        self.width, self.above, self.held = width, 0, 0
        self.counts = np.zeros(episodes, np.min_scalar_type(width))
        # One buffer, since many small arrays would fragment the heap between the engine's large ones.
        self._band = np.empty(min(episodes * width, _HELD), [("score", "f8"), ("episode", "i4")])

    @property
    def scores(self) -> Floats:
        return self._band["score"][: self.held]

    def add(self, scores: Floats, start: int, low: float, high: float) -> None:
        above = scores > high
        self.counts[start : start + len(scores)] = counts = np.einsum("eq->e", above, dtype=np.int32)
        places = np.flatnonzero((scores >= low) & ~above)
        if (end := self.held + len(places)) > len(self._band):
            self._band = np.resize(self._band, 2 * end)
        new = self._band[self.held : end]
        new["score"], new["episode"] = scores.ravel()[places], start + places // self.width
        self.above, self.held = self.above + int(counts.sum()), end

    def narrow(self, low: float, high: float) -> None:
        """Count the held scores above `high`, and drop those below `low`."""
        band, above = self._band[: self.held], self.scores > high
        np.add.at(self.counts, band["episode"][above], self.counts.dtype.type(1))
        inside = band[(self.scores >= low) & ~above]
        self._band[: len(inside)] = inside
        self.above, self.held = self.above + int(np.count_nonzero(above)), len(inside)
