"""All that a classifier has learned, as one value, and the choice of whether to adapt."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import Hashes
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.prediction.calibration import shared
from hypermix_fast.prediction.examples import Examples
from hypermix_fast.prediction.support import AdaptedSupport, Support
from hypermix_fast.prediction.threshold import Threshold, estimate_threshold, needs_stored_scores

# These heads answer by the cosine to a class's mean, which adaptation refines. It would bypass any other.
_ADAPTED_HEADS = ("cosine", "residual")
_LARGEST_UNADAPTED = 20  # No useful threshold on those heads' own score is above this.


class Lesson(NamedTuple):
    """What a classifier was given. `adapt` is None to let it choose, and `calibrated_on` is [m, 1, 32]."""

    examples: Examples
    negatives: Examples | None
    keep: float
    adapt: bool | None
    calibrated_on: Hashes = np.zeros((0, 1, 32), np.uint8)

    def with_images(self, more: Examples | None, unknown: Examples | None) -> "Lesson":
        """Add examples and negatives. A negative that is given a class stops being a negative."""
        examples, negatives = self.examples.joined(more) if more else self.examples, self.negatives
        if negatives and more and (moved := negatives.copies_of(more)).any():
            negatives = None if moved.all() else negatives.without(np.flatnonzero(moved))
        if unknown:
            shared(unknown, examples, "is in the support set, so it cannot be an unknown example: remove one")
            if unknown.features.shape[1] < examples.features.shape[1]:
                raise InputError("the unknown examples lack the early features that the support set has")
            if not negatives:
                negatives = unknown
            elif not (old := unknown.identical_to(negatives)).all():
                negatives = negatives.joined(unknown.without(np.flatnonzero(old)))
        return self._replace(examples=examples, negatives=negatives)

    def support(self, engine: Engine, rows: Indices, adapted: bool) -> Support:
        """The support set of these rows of the examples."""
        features, labels, classes = (
            self.examples.features[rows],
            self.examples.labels[rows],
            self.examples.classes,
        )
        if not adapted:
            return Support(engine, np.ascontiguousarray(features[:, : engine.dim]), labels, classes)
        negatives = self.negatives.features[self.negatives.distinct] if self.negatives else None
        return AdaptedSupport(engine, features, labels, classes, negatives)


class State(NamedTuple):
    """It is replaced whole, so no thread sees half of a change, and a change that fails changes nothing.

    `support` is fitted to the `counted` rows of the lesson's examples.
    """

    lesson: Lesson
    counted: Indices
    support: Support
    threshold: Threshold

    @property
    def examples(self) -> Examples:
        return self.lesson.examples

    @property
    def adapted(self) -> bool:
        return isinstance(self.support, AdaptedSupport)

    @staticmethod
    def fit(
        engine: Engine, lesson: Lesson, threshold: Threshold | None, adapted: bool | None = None
    ) -> "State":
        """Fit the classes, and estimate a threshold unless one is given. `adapted` overrules the choice."""
        rows = lesson.examples.distinct
        seen = lesson.examples.seen_by(engine)[rows]
        if adapted is None:
            adapted = _adapts(engine, lesson, threshold)
            # The scores that training stored are unadapted ones.
            if lesson.adapt is None and not (threshold or lesson.negatives or lesson.keep == 1):
                adapted = adapted and not needs_stored_scores(lesson.support(engine, rows, False), seen)
        support = lesson.support(engine, rows, adapted)
        # This first answer also fits the classes, so that predictions find them ready.
        if not support.answer(support.features[:1])[1].any() and support.ways == 1:
            raise InputError("this model's head learns by telling classes apart, so it needs at least two")
        return State(lesson, rows, support, threshold or estimate_threshold(support, lesson.keep, seen))

    def with_threshold(self, lesson: Lesson, threshold: Threshold | None) -> "State":
        """Set or estimate the threshold. The fit stays, unless the threshold is for the other score."""
        engine = self.support.engine
        if threshold and _adapts(engine, lesson, threshold) == self.adapted:
            return self._replace(lesson=lesson, threshold=threshold)
        fitted = State.fit(engine, lesson, threshold)
        return (
            fitted
            if fitted.adapted != self.adapted
            else self._replace(lesson=lesson, threshold=fitted.threshold)
        )

    def with_lesson(self, lesson: Lesson) -> "State":
        """Fit again. A threshold that the user chose stays, as long as it is a value of the same score."""
        engine, ways = self.support.engine, len(lesson.examples.classes)
        # A single class has no rivals, so both the softmax and the adapted score change with a second one.
        by_rivals = self.adapted or engine.default_score != "top_logit"
        same_score = not (by_rivals and (ways == 1) != (self.support.ways == 1))
        if self.threshold.source in ("given", "calibrated") and same_score:
            if self.adapted or not lesson.negatives:
                return State.fit(engine, lesson, self.threshold, self.adapted)
            if self.threshold.source == "given" and np.isfinite(self.threshold.value):
                raise InputError(_NEEDS_ADAPTING)
        return State.fit(engine, lesson, None)


_NEEDS_ADAPTING = (
    "unknown examples lower only the adapted score, and this classifier's head, threshold or adapt=False "
    "selects the unadapted one: pass adapt=True (--adapt), with a threshold for that score or none"
)


def _adapts(engine: Engine, lesson: Lesson, threshold: Threshold | None) -> bool:
    adapts = lesson.adapt
    if adapts is None:
        adapts = engine.head_name in _ADAPTED_HEADS and engine.default_score == "top_logit"
        # A given threshold keeps its meaning: unless it is too large for that, it is for the unadapted score.
        adapts = adapts and (threshold is None or threshold.value > _LARGEST_UNADAPTED)
    if lesson.negatives and not adapts:
        raise InputError(_NEEDS_ADAPTING)
    return adapts
