"""Choosing a threshold from scores of images that nothing has learned from."""

import math
from typing import NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.engines.support import Mask
from hypermix_fast.prediction import fallback
from hypermix_fast.prediction.cross_validation import MIN_SHOTS, cross_validate
from hypermix_fast.prediction.fallback import TRAINING, VALIDATION, stored_cases, stored_scores
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import Support

DEFAULT_KEEP = 0.9

# How each source of a threshold is told to users, after "the threshold was".
ORIGINS = {
    "support": "estimated from the support set",
    "model": "measured by training on its validation classes, as the support set is too small",
    "given": "given",
    "calibrated": "calibrated on examples",
}

_ENOUGH_UNSEEN = 20  # With fewer unseen support images, the scores that training stored make up the rest.
_LITTLE = 0.2  # If no more than this share needs stored scores, the other classes can stand in for it.
_MEMORISED = 0.75  # An estimate that keeps under this share of its aim among validation images is too high.
_OTHER_WAYS = (
    "calibrate on other images of the classes (--known), give a threshold (--threshold), "
    "or label every image and see the scores (--keep 1)"
)


class Threshold(NamedTuple):
    """`source` is a key of `ORIGINS`, and `origin` says more, in words."""

    value: float
    source: str
    origin: str

    @staticmethod
    def of(value: float, source: str, remark: str = "") -> "Threshold":
        return Threshold(float(value), source, ORIGINS[source] + remark)


def check_threshold_options(keep: float | None, threshold: float | None) -> None:
    """Refuse a `keep` or a `threshold` that makes no sense, and the two together."""
    if keep is not None and threshold is not None:
        raise InputError("a threshold cannot go with keep, which estimates one: give only one of them")
    if keep is not None and not 0 < keep <= 1:
        raise InputError(f"keep is a share above 0 and at most 1, such as 0.9, not {keep}")
    if threshold is not None and math.isnan(threshold):
        raise InputError("the threshold must be a number, not NaN")


def estimate_threshold(support: Support, keep: float, seen: Mask | None = None) -> Threshold:
    """The threshold that keeps `keep` of new known images. The model trained on the `seen` rows."""
    if keep == 1:
        return Threshold.of(-math.inf, "given")
    if seen is not None and seen.any():
        return _for_seen_images(support, keep, seen)
    scores = cross_validate(support)
    if scores is None:
        return Threshold.of(_for_tiny_set(support).threshold(keep), "model")
    value = scores.threshold(keep)
    if "training_images" in support.engine.history:
        return Threshold.of(value, "support")
    return _unless_memorised(support, keep, value)


def needs_stored_scores(support: Support, seen: Mask) -> bool:
    """Whether this unadapted support set's threshold would rest on the scores that training stored."""
    if support.sizes.max() < MIN_SHOTS:
        return True
    if not stored_cases(support, TRAINING) and not stored_cases(support, VALIDATION):
        return False
    if seen.any():
        return bool(_untested_shares(support, seen).mean() > _LITTLE)
    is_format_1 = "training_images" not in support.engine.history
    return is_format_1 and estimate_threshold(support, DEFAULT_KEEP).source == "model"


def _untested_shares(support: Support, seen: Mask) -> Floats:
    """The part of each class that needs stored scores: its seen part, unless unseen images stand in."""
    shares = np.bincount(support.labels, seen) / support.sizes
    shares[shares < 1] *= max(0.0, 1 - np.count_nonzero(~seen) / _ENOUGH_UNSEEN)
    return shares


def _for_seen_images(support: Support, keep: float, seen: Mask) -> Threshold:
    """The model's training images score far above new ones, so their own scores are never used."""
    own = cross_validate(support, ~seen)
    table = TRAINING if stored_cases(support, TRAINING) else VALIDATION
    needs = _untested_shares(support, seen) if own else np.ones(support.ways)
    share = float(needs.mean())
    stored = stored_scores(support, table, support.sizes[needs > 0]) if share else None
    reason = f"the model trained on {seen.sum():,} of the {len(seen):,} support images"
    if own and (not stored or share < 0.5):
        scores = own.mixed(stored, share) if stored else own
        return Threshold.of(scores.threshold(keep), "support", f", without scoring some images: {reason}")
    if not stored:
        raise InputError(
            f"no threshold can be estimated: {reason}, which score higher than new images will, and it "
            f"stores no scores of other images for this size and score. Add images that it has not seen, "
            f"{_OTHER_WAYS}"
        )
    images = "held-out images of its classes" if table == TRAINING else "its validation classes"
    scores = own.mixed(stored, share) if own else stored
    return Threshold(scores.threshold(keep), "model", f"measured by training on {images}, as {reason}")


def _for_tiny_set(support: Support) -> Scores:
    """The scores of the validation classes, where they hold."""
    history, stored = support.engine.history, stored_scores(support, VALIDATION)
    # Numbers are left out, as each split of a data set may number its own classes from 0.
    trained = {name for name in history.get("training_classes", ()) if not name.isdecimal()}
    if not stored:
        problem = "the model stores none for this image size and score"
    elif support.ways > (most := max(case["ways"] for case in stored_cases(support, VALIDATION))):
        problem = f"the model's own was measured on at most {most:,} classes, not {support.ways:,}"
    elif not fallback.looks_like_validation(support):
        problem = "the model's own was measured on another kind of image"
    elif trained.issuperset(history.get("validation_classes") or [None]) and trained.isdisjoint(
        support.classes
    ):
        problem = "the model's own was measured on the classes that it trained on, and these are others"
    else:
        return stored
    raise InputError(
        f"the support set is too small to set a threshold: no class has {MIN_SHOTS} different images (copies "
        f"and nearly equal shots count once), and {problem}. Add images, {_OTHER_WAYS}"
    )


def _unless_memorised(support: Support, keep: float, value: float) -> Threshold:
    """A format-1 model records only its training classes, so seen images must be told by their scores."""
    if set(support.engine.history.get("training_classes", ())).isdisjoint(support.classes):
        return Threshold.of(value, "support")
    stored = stored_scores(support, VALIDATION)
    if stored and np.mean(stored.values >= value) < _MEMORISED * keep and not fallback.is_other_kind(support):
        reason = "the support images score as if the model had trained on them"
        return Threshold(
            stored.threshold(keep), "model", f"measured by training on its validation set, as {reason}"
        )
    return Threshold.of(value, "support", ". It is too high if the model trained on these very images")
