"""Scores of known images that training stores in a model, for support sets that cannot estimate their own.

Such a set is too small, or the model trained on its images. Only quantiles and the features' mean and
variance are stored, so a model holds no single image's features.
"""

import math
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import Mask
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import Support, choose_score

HISTORY_KEY = "thresholds"
# The tables under that key: for validation classes, and for held-out images of the training classes.
VALIDATION, TRAINING = "cases", "training_cases"

Labelled = tuple[Floats, Indices]

_KEEP = (0.001, 0.1, 0.3, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999)
_WAYS = (1, 2, 5, 10, 20, 50)
_MOST_WAYS = 200
_SHOTS = (1, 2, 5, 20)
_SCORES, _QUERIES = 4000, 4  # for each entry of a table, and for each class of an episode
_GROWTH = 0.5  # A score is close to linear in shots ** -_GROWTH.
_SAMPLE = 1000
_TESTED_CLASSES = 20


def measure_fallback(
    engine: Engine,
    features: Floats | None = None,
    labels: Indices | None = None,
    trained: Labelled | None = None,
    held_out: Labelled | None = None,
) -> dict[str, Any]:
    """Measure what known images score, by the number of classes and of shots.

    Args:
        engine: Runs the trained head.
        features: Features [n, D] of validation images that the model never trained on, if there are any.
        labels: Their classes [n].
        trained: The features and classes of images that the model trained on.
        held_out: The same for other images of those classes, with the same class numbers.
    """
    stored: dict[str, Any] = {"image_size": engine.image_size, "keep": list(_KEEP)}
    if features is not None and labels is not None:
        stored |= {"mean": features.mean(0).tolist(), "variance": features.var(0).tolist()}
        stored[VALIDATION] = _measure(engine, (features, labels), None)
    if trained and held_out:
        stored[TRAINING] = _measure(engine, trained, held_out)
    return stored


def stored_cases(support: Support, table: str) -> list[dict[str, Any]]:
    """The entries of one of the model's tables that are for this score and image size."""
    stored = support.engine.history.get(HISTORY_KEY)
    if not stored or stored["image_size"] != support.engine.image_size:
        return []
    return [case for case in stored.get(table, ()) if case["score"] == support.score]


def stored_scores(support: Support, table: str, sizes: Indices | None = None) -> Scores | None:
    """The stored scores for the nearest number of classes, with `sizes` shots or else the support's."""
    if not (cases := stored_cases(support, table)):
        return None
    ways, quantiles = np.log([case["ways"] for case in cases]), np.array([case["by_shots"] for case in cases])
    wanted = np.log([support.ways])
    if wanted > ways[-1] and len(cases) > 1:
        by_shots = _on_line(wanted, ways, quantiles)
    else:
        by_shots = quantiles[np.abs(ways - wanted).argmin()]
    measured, shots = np.array(_SHOTS[: len(by_shots)]), support.sizes if sizes is None else sizes
    values = np.sort(_on_line(-(shots**-_GROWTH), -(measured**-_GROWTH), by_shots))
    shares = 1 - np.array(support.engine.history[HISTORY_KEY]["keep"][::-1])
    return Scores.of(np.interp(np.arange(1, _SAMPLE) / _SAMPLE, shares, values))


def looks_like_validation(support: Support) -> bool:
    """Whether the support images are of the kind that the model's validation images were.

    Each limit is wider for fewer classes, whose mean is noisier. They were chosen for models of CIFAR-FS,
    so that its other classes pass, and a few classes of digits or of full-size photos do not.
    """
    if is_other_kind(support):
        return False
    # The second image of each class, against the first, shows directly what a known image scores.
    first = np.isin(np.arange(len(support.labels)), np.unique(support.labels, return_index=True)[1])
    if first.all():
        return True
    known = _held_out(support, ~first[None])
    return abs(_distance(support, known, np.array([1]))) <= 0.4 + 2 / math.sqrt(len(known))


def is_other_kind(support: Support) -> bool:
    """Whether the images lie far from the validation set, or the model cannot tell their classes apart."""
    stored = support.engine.history[HISTORY_KEY]
    if "mean" in stored:  # Format 1 has none.
        variance = np.array(stored["variance"]) + 1e-3 * np.mean(stored["variance"])
        away = np.mean(np.square(support.features.mean(0) - stored["mean"]) / variance.clip(1e-30))
        if away > 0.19 + 4.5 / support.ways**2 + 1 / stored[VALIDATION][-1]["ways"]:
            return True
    if support.ways < 2 + (support.score != "top_logit"):
        return False
    # Against the other classes, a class's images are unknowns, and should score below known images.
    asked = support.labels == np.arange(min(support.ways, _TESTED_CLASSES))[:, None]
    return _distance(support, _held_out(support, asked), support.sizes) > 1.5 / math.sqrt(len(asked))


def _on_line(wanted: Floats, points: Floats, values: Floats) -> Floats:
    """Interpolate or extrapolate `values` [P, ...] from rising `points` [P], and average over `wanted`."""
    low = (np.searchsorted(points, wanted) - 1).clip(0, len(points) - 2)
    along = (wanted - points[low]) / (points[low + 1] - points[low])
    shares = np.bincount(low, 1 - along, len(points)) + np.bincount(low + 1, along, len(points))
    return np.tensordot(shares / len(wanted), values, 1)


def _held_out(support: Support, asked: Mask) -> Floats:
    """For each row of `asked` [E, n], the scores of those images against all of the others."""
    return np.concatenate([part.scores for part in support.score_folds(~asked, asked, support.score)])


def _distance(support: Support, scores: Floats, sizes: Indices) -> float:
    """How many standard deviations the mean of `scores` lies above the validation images' mean score."""
    known = stored_scores(support, VALIDATION, sizes)
    assert known
    return float((scores.mean() - known.values.mean()) / max(known.values.std(), 1e-12))


def _measure(engine: Engine, shown: Labelled, asked: Labelled | None) -> list[dict[str, Any]]:
    """Score episodes whose support is from `shown`, and whose queries are from `asked` or else `shown`."""
    rng = np.random.default_rng(0)
    parts = [shown] if asked is None else [shown, asked]
    spare = asked is None  # A class then keeps an image back to be its query.
    numbers, counts = np.unique(shown[1], return_counts=True)
    classes = np.intersect1d(numbers[counts >= 2 + spare], parts[-1][1])
    if not len(classes):
        return []
    classes = rng.permutation(classes)[:_MOST_WAYS]
    table = engine.encode(np.concatenate([features for features, _ in parts]))
    rows, starts, sizes = _shuffled(shown[1], classes, rng)
    query_rows, query_starts, query_sizes = _shuffled(parts[-1][1], classes, rng)
    cases = []
    for ways in sorted({min(ways, len(classes)) for ways in (*_WAYS, _MOST_WAYS)}):
        score, by_shots = choose_score(engine, ways), []
        for shots in (shots for shots in _SHOTS if shots <= np.median(sizes) - spare):
            every = np.tile(np.arange(len(classes)), (_SCORES // _QUERIES // ways, 1))
            chosen = rng.permuted(every, axis=1)[:, :ways, None]
            # The support is a run of a class's shuffled images. A small class repeats its images.
            size, shape = sizes[chosen], (*chosen.shape[:2], _QUERIES)
            first, used = rng.integers(size), np.minimum(shots, size - spare)
            support = rows[starts[chosen] + (first + np.arange(shots) % used) % size]
            if spare:
                queries = rows[starts[chosen] + (first + rng.integers(used, size, shape)) % size]
            else:
                places = rng.integers(0, query_sizes[chosen], shape)
                queries = len(shown[1]) + query_rows[query_starts[chosen] + places]
            scores, _ = engine.score_episodes(table, support, queries.reshape(len(queries), -1), score)
            by_shots.append(np.quantile(scores, 1 - np.array(_KEEP)).tolist())
        cases.append({"ways": ways, "score": score, "by_shots": by_shots})
    return cases


def _shuffled(
    labels: Indices, classes: Indices, rng: np.random.Generator
) -> tuple[Indices, Indices, Indices]:
    """The rows by class, shuffled within each, and the start and the length of each of `classes`."""
    rows = np.lexsort([rng.random(len(labels)), labels])
    starts, ends = (np.searchsorted(labels[rows], classes, side) for side in ("left", "right"))
    return rows, starts, ends - starts
