"""An embedded support set, and the scores of images against all or part of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.engine import Engine

Mask = NDArray[np.bool_]

# A class with more images than this holds several out at a time.
MAX_FOLDS = 20
_LABEL_FLOATS = 2**22
_SAME_IMAGE = 1e-4  # Rounding moves an image's features by less than this from batch to batch.


def choose_score(engine: Engine, ways: int) -> str:
    """One class has a softmax of 1 whatever the image. Log-odds rank as MSP does, and do not saturate."""
    return "top_logit" if ways == 1 or engine.default_score == "top_logit" else "log_odds"


@dataclass(frozen=True, eq=False)
class Support:
    """Features [n, D] in any order, and their labels [n], which use every number below `ways`."""

    engine: Engine
    features: Floats
    labels: Indices

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.labels)

    @property
    def ways(self) -> int:
        return len(self.sizes)

    @property
    def score(self) -> str:
        return choose_score(self.engine, self.ways)

    @cached_property
    def places(self) -> Indices:
        """Each image's position within its class."""
        order = np.argsort(self.labels, kind="stable")
        return np.argsort(order) - (np.cumsum(self.sizes) - self.sizes)[self.labels]

    def folds(self, shift: Indices | int = 0) -> Indices:
        """Deal each class into folds, with the numbers moved back by `shift` in a circle."""
        return np.asarray((self.places - shift) % np.minimum(self.sizes, MAX_FOLDS)[self.labels])

    def classify(self, queries: Floats, output: str | None = None) -> tuple[Floats, Indices]:
        """Features [Q, D] -> (scores [Q], classes [Q])."""
        count = len(self.labels)
        table = self.engine.encode(np.concatenate([self.features, queries]))
        rows = np.arange(count + len(queries))[None]
        scores, best = self.engine.score_episodes(
            table, rows[:, :count], rows[:, count:], output or self.score, self._one_hot[None]
        )
        return scores[0], best[0]

    def held_out(self, kept: Mask, asked: Mask, output: str | None = None) -> Iterator[Floats]:
        """For each row of the masks [E, n], the scores of the `asked` images against the `kept` ones."""
        step = max(1, _LABEL_FLOATS // self._one_hot.size)
        for start in range(0, len(kept), step):
            part = slice(start, start + step)
            counts = asked[part].sum(1)
            queries = np.argsort(~asked[part], axis=1, kind="stable")[:, : counts.max()]
            rows = np.tile(np.arange(len(self.labels)), (len(queries), 1))
            labels = kept[part, :, None] * self._one_hot
            scores, _ = self.engine.score_episodes(self._table, rows, queries, output or self.score, labels)
            yield from (row[:count] for row, count in zip(scores, counts, strict=True))

    def without_copies(self) -> tuple["Support", Indices]:
        """One of each picture in a class, and the rows that those are. A copy would vouch for its twin."""
        features = self.features.astype(np.float64)
        # Along any one direction, copies are neighbours.
        order = np.lexsort([features @ np.cos(np.arange(features.shape[1])), self.labels])
        steps = np.linalg.norm(np.diff(features[order], axis=0), axis=1)
        same = steps <= _SAME_IMAGE * np.linalg.norm(features, axis=1)[order[1:]]
        same &= np.diff(self.labels[order]) == 0
        rows = np.sort(order[np.append(True, ~same)])
        return Support(self.engine, self.features[rows], self.labels[rows]), rows

    @cached_property
    def _table(self) -> Any:
        return self.engine.encode(self.features)

    @cached_property
    def _one_hot(self) -> Floats:
        return np.asarray(self.labels[:, None] == np.arange(self.ways), np.float32)
