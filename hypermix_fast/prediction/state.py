"""All that a classifier has learned, as one value."""

from typing import NamedTuple

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.prediction.examples import Examples
from hypermix_fast.prediction.support import Support, choose_score
from hypermix_fast.prediction.threshold import Threshold, estimate_threshold


class State(NamedTuple):
    """It is replaced whole, so no thread sees half of a change, and a change that fails changes nothing.

    `support` is fitted to the `counted` rows of `examples`.
    """

    examples: Examples
    counted: Indices
    support: Support
    keep: float
    threshold: Threshold

    @staticmethod
    def fit(engine: Engine, examples: Examples, keep: float, threshold: Threshold | None) -> "State":
        """Fit the class weights, and estimate a threshold unless one is given."""
        support = examples.fitted(engine, examples.distinct)
        weights = support.weights  # Fitted now, so that predictions find them ready.
        if support.ways == 1 and not weights.any():
            raise InputError("this model's head learns by telling classes apart, so it needs at least two")
        threshold = threshold or estimate(engine, examples, keep)
        return State(examples, examples.distinct, support, keep, threshold)

    def with_examples(self, examples: Examples) -> "State":
        """A threshold that the user chose stays, as long as it is a value of the same score."""
        engine = self.support.engine
        same_score = choose_score(engine, len(examples.classes)) == self.support.score
        stays = same_score and self.threshold.source in ("given", "calibrated")
        return State.fit(engine, examples, self.keep, self.threshold if stays else None)


def estimate(engine: Engine, examples: Examples, keep: float) -> Threshold:
    """The threshold that keeps `keep` of new images of the examples' classes."""
    rows = examples.distinct
    return estimate_threshold(examples.fitted(engine, rows), keep, examples.seen_by(engine)[rows])
