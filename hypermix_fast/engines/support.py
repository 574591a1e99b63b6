"""One support set on any engine. Its class weights are fitted once, and queries are scored against them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Failure, ImageBatch, ImageSource
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.embedding import stream_features
from hypermix_fast.engines.protocol import Engine

Mask = NDArray[np.bool_]

_BLOCK_CLASSES = 128
_BLOCK_LOGITS = 2**22
# A head that fits all of its classes together takes their labels as one dense matrix.
MAX_JOINT_LABELS = 200_000_000


class ScoredBatch(NamedTuple):
    """A batch of queries. `features`, `scores` and `best` have one row for each of `images.sources`."""

    images: ImageBatch
    features: Floats
    scores: Floats
    best: Indices


class HeldOut(NamedTuple):
    """The scores and nearest classes of some `rows` of the support set, in one fold."""

    fold: int
    rows: Indices
    scores: Floats
    best: Indices


@dataclass(frozen=True, eq=False)
class FittedSupport:
    """Features [S, D] in any order, with class numbers [S] from 0, or soft labels [S, N].

    It never changes, so threads can share it. Memory grows with the features, not with images times classes.
    A `score` is the name of a score, giving [Q], or "logits", giving [Q, N].
    """

    engine: Engine
    features: Floats
    labels: NDArray[Any]

    @cached_property
    def ways(self) -> int:
        return int(self.labels.max()) + 1 if self.labels.ndim == 1 else int(self.labels.shape[1])

    @property
    def early(self) -> bool:
        """Whether queries are embedded with their early features, which only a subclass uses."""
        return False

    @cached_property
    def weights(self) -> Floats:
        """Each class's weights [N, C+1], with the bias last."""
        return self._fit(self.engine.encode(self.features), np.arange(len(self.labels)))

    def score_features(self, queries: Floats, score: str) -> tuple[Floats, Indices]:
        """Features [Q, D] -> (scores, nearest classes [Q])."""
        if not len(queries):
            return np.empty((0, self.ways) if score == "logits" else 0, np.float32), np.empty(0, np.int64)
        table = self.engine.encode(queries)
        parts = [
            self.engine.score_queries(self._device_weights, table, rows, score)
            for rows in self._blocks(np.arange(len(queries)))
        ]
        scores, best = zip(*parts, strict=True)
        return np.concatenate(scores), np.concatenate(best)

    def score_images(
        self, sources: Iterable[ImageSource], score: str, batch_size: int | None = None
    ) -> Iterator[ScoredBatch]:
        """Yield batches in order. An image that cannot be read or embedded is among a batch's failures."""
        for images, features in stream_features(self.engine, sources, batch_size, self.early):
            if not (finite := np.asarray(np.isfinite(features).all(1))).all():
                images, features = _without(images, ~finite), features[finite]
            yield ScoredBatch(images, features, *self.score_features(features, score))

    def score_folds(self, kept: Iterable[Mask], asked: Iterable[Mask], score: str) -> Iterator[HeldOut]:
        """For each pair of masks [S], fit the `kept` images and score the `asked` ones, in order of row.

        A large fold comes in several parts. A class with no kept image has a logit of -inf.
        """
        table = self.engine.encode(self.features)
        for fold, (fitted, queries) in enumerate(zip(kept, asked, strict=True)):
            weights = self.engine.to_device(self._fit(table, np.flatnonzero(fitted)))
            for rows in self._blocks(np.flatnonzero(queries)):
                yield HeldOut(fold, rows, *self.engine.score_queries(weights, table, rows, score))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_device_weights"}

    @cached_property
    def _device_weights(self) -> Any:
        return self.engine.to_device(self.weights)

    def _blocks(self, rows: Indices) -> Iterator[Indices]:
        step = max(1, _BLOCK_LOGITS // self.ways)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def _fit(self, table: Any, rows: Indices) -> Floats:
        labels = self.labels[rows]
        if labels.ndim == 2:
            return self.engine.class_weights(table, rows, labels.astype(np.float32, copy=False))
        step = _BLOCK_CLASSES if self.engine.fits_classes_apart else self.ways
        if not self.engine.fits_classes_apart and len(rows) * self.ways > MAX_JOINT_LABELS:
            raise InputError(
                f"this model's head fits all classes together, and {len(rows):,} images times {self.ways:,} "
                f"classes is past its limit of {MAX_JOINT_LABELS:,}: use fewer images, or another head"
            )
        blocks = []
        for first in range(0, self.ways, step):
            inside = (labels >= first) & (labels < first + step)
            inside[0] |= not inside.any()  # The head needs a row. This one's labels are zeros, like padding.
            one_hot = labels[inside, None] == np.arange(first, min(first + step, self.ways))
            blocks.append(self.engine.class_weights(table, rows[inside], one_hot.astype(np.float32)))
        return np.concatenate(blocks)


def _without(images: ImageBatch, broken: Mask) -> ImageBatch:
    """The same batch, with these images moved to its failures."""
    reason, good = "its features are NaN or infinite", np.flatnonzero(~broken)
    failures = [Failure(images.positions[row], images.sources[row], reason) for row in np.flatnonzero(broken)]
    return ImageBatch(
        [images.sources[row] for row in good],
        images.pixels[good],
        sorted(images.failures + failures, key=lambda failure: failure.position),
        [images.positions[row] for row in good],
    )
