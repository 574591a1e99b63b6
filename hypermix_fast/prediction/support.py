"""A fitted support set that answers queries and cross-validates itself, with or without adaptation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import FittedSupport, Mask
from hypermix_fast.models.config import QUERY_TERM_GAIN
from hypermix_fast.prediction.adaptation import TINY, Adaptation, largest
from hypermix_fast.prediction.folds import NEVER, assign_folds
from hypermix_fast.prediction.probabilities import fit_temperature

_BLOCK_LOGITS = 2**22
_KEPT_LOGITS = 32  # Classes after these have too little probability to move the temperature.


def choose_score(engine: Engine, ways: int) -> str:
    """The score that an unadapted classifier of `ways` classes compares with its threshold."""
    # With one class the softmax is always 1. With more, log-odds rank as it does, and do not round to 1.
    return "top_logit" if ways == 1 or engine.default_score == "top_logit" else "log_odds"


class Tested(NamedTuple):
    """Support `rows`, each scored by a fit without it, with its `own` class's logit and its `top` logits."""

    rows: Indices
    scores: Floats
    best: Indices
    own: Floats
    top: Floats


@dataclass(frozen=True, eq=False)
class Support(FittedSupport):
    """Features [n, D] of different pictures, and their labels [n], which use every number below `ways`.

    It answers with the model's head and score.
    """

    classes: Sequence[str] = ()  # their names, where those are known

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.labels)

    @property
    def score(self) -> str:
        return choose_score(self.engine, self.ways)

    def places(self, ranks: Indices) -> Indices:
        """Each image's position within its class, when the class is sorted by `ranks` [n]."""
        order = np.lexsort(
            [self.features.sum(1), ranks, self.labels]
        )  # The order of the files plays no part.
        return np.asarray(np.argsort(order) - (np.cumsum(self.sizes) - self.sizes)[self.labels])

    def answer(self, queries: Floats) -> tuple[Floats, Floats]:
        """Features [Q, D] -> (scores [Q], logits [Q, N])."""
        queries = queries[:, : self.engine.dim]
        return self.score_features(queries, self.score)[0], self.score_features(queries, "logits")[0]

    def score_unknown(self, features: Floats) -> Floats:
        """The scores of the unknown examples that a threshold is being calibrated on."""
        return self.answer(features)[0]

    def subset(self, kept: Mask) -> Self:
        """A fit of only these rows, which must include some of every class."""
        return replace(self, features=self.features[kept], labels=self.labels[kept])

    def test(self, kept: Mask, asked: Mask) -> Iterator[Tested]:
        """Score the `asked` rows against a fit of the `kept` ones, in parts that bound the memory."""
        fitted = self.subset(kept)
        for rows in self.blocks(np.flatnonzero(asked)):
            scores, logits = fitted.answer(self.features[rows])
            own = logits[np.arange(len(rows)), self.labels[rows]]
            yield Tested(rows, scores, logits.argmax(1), own, largest(logits, _KEPT_LOGITS))

    def blocks(self, rows: Indices) -> list[Indices]:
        return np.array_split(rows, max(1, len(rows) * self.ways // _BLOCK_LOGITS))

    @cached_property
    def folds(self) -> Indices:
        return assign_folds(self.features[:, : self.engine.dim], self.labels)

    @cached_property
    def tested(self) -> Tested | None:
        """The cross-validation, which fits everything again in each fold. None if no class has two images."""
        masks = (self.folds == fold for fold in np.unique(self.folds[self.folds != NEVER]))
        parts = [part for held in masks for part in self.test(~held, held)]
        return Tested(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    @cached_property
    def temperature(self) -> float | None:
        """What to divide the logits by for calibrated probabilities. None if nothing can be held out."""
        if self.ways == 1:
            return 1.0
        tested = self.tested
        return tested and fit_temperature(tested.own, tested.top, self.sizes[self.labels[tested.rows]])


@dataclass(frozen=True, eq=False)
class AdaptedSupport(Support):
    """It answers by an `Adaptation` of the head's query vectors. Its features may end in early features."""

    negatives: Floats | None = None  # the features of images of none of the classes

    @property
    def score(self) -> str:
        return "adapted"

    @property
    def early(self) -> bool:
        return bool(self.features.shape[1] > self.engine.dim)

    @cached_property
    def adaptation(self) -> Adaptation:
        rows, extra = self._rows(self.features)[0], self.features.shape[1] - self.engine.dim
        negatives = rows[:0] if self.negatives is None else self._rows(self.negatives)[0]
        widths = (rows.shape[1] - extra, extra) if extra else (rows.shape[1],)
        bias = None
        if self.engine.head_name == "residual":
            # Meta-training learns which classes attract unknowns, and gives those a lower bias.
            logits = FittedSupport(self.engine, self.features[:, : self.engine.dim], self.labels).weights[
                :, -1
            ]
            bias = (logits - logits.mean()) / np.linalg.norm(rows[0, : widths[0]])
        return Adaptation.fit(rows, self.labels, widths, negatives, bias)

    def answer(self, queries: Floats) -> tuple[Floats, Floats]:
        return self.adaptation.answer(*self._rows(queries))

    def score_unknown(self, features: Floats) -> Floats:
        return self.adaptation.answer(*self._rows(features), are_negatives=True)[0]

    def score_features(self, queries: Floats, score: str) -> tuple[Floats, Indices]:
        if not len(queries):
            return super().score_features(queries, score)
        scores, logits = self.answer(queries)
        return logits if score == "logits" else scores, logits.argmax(1)

    @cached_property
    def corrected(self) -> bool:
        """Whether the head has a base correction, which adds a coordinate to its query vectors."""
        dim = self.engine.dim
        vectors = self.engine.query_vectors(self.features[:1, :dim])
        return self.engine.head_name == "residual" and vectors.shape[1] > dim

    def _rows(self, features: Floats) -> tuple[Floats, Floats | float]:
        """The rows and shifts that the adaptation takes."""
        dim = self.engine.dim
        vectors, early = (
            self.engine.query_vectors(features[:, :dim]),
            features[:, dim : self.features.shape[1]],
        )
        if not self.corrected:
            return np.hstack([vectors, early]), 0.0
        lengths = np.maximum(np.linalg.norm(vectors[:, :-1], axis=1), TINY)
        return np.hstack([vectors[:, :-1], early]), vectors[:, -1] / (QUERY_TERM_GAIN * lengths)
