"""From episodes to scores and metrics, through the model's head or through a user's function."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.progress import track
from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.evaluation.acceptance import Acceptance
from hypermix_fast.evaluation.detectors import Detector
from hypermix_fast.evaluation.embedded import Embedded, EpisodeBatch
from hypermix_fast.evaluation.metrics import Estimate, auroc

# Support features [S, D], their labels [S] and query features [Q, D] -> logits [Q, N].
Method = Callable[[Floats, Indices, Floats], ArrayLike]

# A few episodes, with the score and the predicted class of each query [E, Q].
Answers = tuple[Episodes, Floats, Indices]

_DETECTOR_FLOATS = 2**20


class Scored(NamedTuple):
    """A few episodes: which known queries were classified rightly, their scores, and the unknowns' scores."""

    correct: NDArray[np.bool_]
    known: Floats
    unknown: Floats


@dataclass(frozen=True, eq=False)
class Metrics:
    """Each metric's fraction in each episode. FPR@90's interval cannot be told from those, so it is kept."""

    per_episode: dict[str, Floats] = field(repr=False)
    fpr90: Estimate | None  # None without unknown queries
    answers: list[Answers] = field(repr=False)  # Empty, unless they were asked for.


def measure(
    embedded: Embedded,
    blocks: Iterable[Episodes],
    count: int,
    detector: Detector,
    progress: bool = False,
    method: Method | None = None,
    keep_answers: bool = False,
) -> Metrics:
    """Score `count` episodes, which index the rows of `embedded`. `blocks` may be iterated twice."""
    accuracy, area = np.empty((2, count))
    for narrow in True, False:
        acceptance, kept, done = Acceptance(count, narrow), [], 0
        with track("Scoring episodes", count, progress) as advance:
            for answers in _answer(embedded, blocks, detector, method):
                correct, known, unknown = _scored(*answers)
                rows = slice(done, done := done + len(known))
                accuracy[rows] = correct.mean(1)
                if unknown.size:
                    area[rows] = auroc(known, unknown)
                    acceptance.add(known, unknown)
                elif not np.isfinite(known).all():  # Otherwise `auroc` checks this.
                    raise InputError("the scores hold NaN or infinity")
                if keep_answers:
                    kept.append(answers)
                advance(len(known))
        if not acceptance.done:
            return Metrics({"accuracy": accuracy}, None, kept)
        if result := acceptance.result():
            break
    assert result
    return Metrics({"accuracy": accuracy, "auroc": area, "fpr90": result[0]}, result[1], kept)


def score_blocks(
    embedded: Embedded, blocks: Iterable[Episodes], detector: Detector, method: Method | None = None
) -> Iterator[Scored]:
    return starmap(_scored, _answer(embedded, blocks, detector, method))


def _scored(episodes: Episodes, scores: Floats, best: Indices) -> Scored:
    targets = episodes.targets
    known, unknown = np.split(scores, [len(targets)], axis=1)
    return Scored(best[:, : len(targets)] == targets, known, unknown)


def _answer(
    embedded: Embedded, blocks: Iterable[Episodes], detector: Detector, method: Method | None
) -> Iterator[Answers]:
    shuffler = np.random.default_rng(0)
    for drawn in blocks:
        view, block = embedded.with_mixes(drawn) if drawn.partner.size else (embedded, drawn)
        if isinstance(detector, str) and method is None:
            yield drawn, *view.engine.score_episodes(view.table, block.support, block.queries, detector)
            continue
        each = (block.support[0].size + block[:1].queries.size) * view.features.shape[1]
        size = max(1, _DETECTOR_FLOATS // each)
        for start in range(0, len(block), size):
            rows = slice(start, start + size)
            yield drawn[rows], *_through_functions(view, block[rows], detector, method, shuffler)


def _through_functions(
    embedded: Embedded,
    episodes: Episodes,
    detector: Detector,
    method: Method | None,
    shuffler: np.random.Generator,
) -> tuple[Floats, Indices]:
    """Queries are drawn class by class, with the unknowns last. A function sees them shuffled."""
    order = shuffler.random(episodes.queries.shape).argsort(1)
    support, queries = episodes.support, np.take_along_axis(episodes.queries, order, 1)
    if method is None:
        logits, best = embedded.engine.score_episodes(embedded.table, support, queries, "logits")
    else:
        logits = np.stack(
            [_run(method, embedded.features, *pair) for pair in zip(support, queries, strict=True)]
        )
        best = logits.argmax(-1)
    if isinstance(detector, str):
        scores = _score_logits(logits, detector)
    else:
        scores = _numbers(detector(EpisodeBatch(logits, support, queries, embedded)), queries.shape, "scores")
    back = order.argsort(1)
    return np.take_along_axis(scores, back, 1), np.take_along_axis(best, back, 1)


def _run(method: Method, features: Floats, support: Indices, queries: Indices) -> Floats:
    ways, shots = support.shape
    logits = method(features[support.ravel()], np.arange(ways).repeat(shots), features[queries])
    logits = _numbers(logits, (len(queries), ways), "logits")
    # A log-probability of minus infinity is fine, unless every class has it.
    if not np.isfinite(logits.max(-1)).all():
        raise InputError("the method's logits hold NaN or infinity")
    return logits


def _numbers(values: Any, shape: tuple[int, ...], what: str) -> Floats:
    array = as_array(values)
    if array.shape != shape or array.dtype.kind not in "biuf":
        who = "method" if what == "logits" else "detector"
        raise InputError(
            f"the {who} must return {what} of shape {shape}, not {array.dtype} of shape {array.shape}"
        )
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _score_logits(logits: Floats, score: Any) -> Floats:
    import torch

    from hypermix_fast.ops import score_logits

    return as_array(score_logits(torch.from_numpy(logits), score)[0])
