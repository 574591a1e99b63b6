"""A fitted support set, with the score that it answers by and the folds that test it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import FittedSupport, Mask

# A class with more images than this holds several out at a time.
MAX_FOLDS = 20


def choose_score(engine: Engine, ways: int) -> str:
    """The score that a classifier of `ways` classes compares with its threshold."""
    # With one class the softmax is always 1. With more, log-odds rank as it does, and do not round to 1.
    return "top_logit" if ways == 1 or engine.default_score == "top_logit" else "log_odds"


@dataclass(frozen=True, eq=False)
class Support(FittedSupport):
    """Features [n, D] of different pictures, and their labels [n], which use every number below `ways`."""

    classes: Sequence[str] = ()  # their names, where those are known

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.labels)

    @property
    def score(self) -> str:
        return choose_score(self.engine, self.ways)

    @cached_property
    def places(self) -> Indices:
        """Each image's position within its class."""
        order = np.argsort(self.labels, kind="stable")
        return np.asarray(np.argsort(order) - (np.cumsum(self.sizes) - self.sizes)[self.labels])

    def folds(self, shift: int = 0) -> Indices:
        """Each image's cross-validation fold within its class. A `shift` gives it another fold's number."""
        count = np.minimum(self.sizes, MAX_FOLDS)[self.labels]
        # A class with few folds repeats an earlier shift, so that a shift never brings a fold back to itself.
        steps = 1 + (shift - 1) % (count - 1).clip(1) if shift else 0
        return np.asarray((self.places - steps) % count)

    def held_out(self, kept: Iterable[Mask], asked: Iterable[Mask], score: str | None = None) -> Floats:
        """For each pair of masks [n], the `asked` images' scores against a fit of the `kept` ones."""
        return np.concatenate([part.scores for part in self.score_folds(kept, asked, score or self.score)])
