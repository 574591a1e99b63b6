"""Comparing an export with the torch model that it came from."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import HyperMixError
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.agreement import feature_error
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.runtime import Graph
from hypermix_fast.engines.onnx.scorer import EpisodeScorer
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.prediction.support import Support

FEATURE_LIMITS = {"fp32": 1e-3, "fp16": 3e-2, "int8": 0.5}
DRIFT_LIMIT = 0.4
HEAD_LIMIT = 1e-3
_CLASSIFIER_LIMIT = 1e-2  # A GPU may round fp16 differently at another batch size.
# Episodes, support images, ways and queries. All differ from the sizes that were traced.
_EPISODES = ((1, 1, 1, 1), (3, 10, 4, 5))


class ExportError(HyperMixError):
    """The exported model does not give the answers of the torch model."""


class Errors(NamedTuple):
    features: float  # The worst image's distance from its torch features, over their length.
    drift: float | None  # int8 only: how far the query vectors moved, over their spread between images.
    head: float  # The worst error in a logit or a score, over the largest logit.


def check_export(scorer: EpisodeScorer, reference: TorchEngine, images: Pixels, expected: Floats) -> Errors:
    """Raise unless every graph agrees with torch. `expected` are torch's features, early ones included."""
    precision, dim = scorer.precision, scorer.dim
    parts = {"features": slice(dim)} | ({"early": slice(dim, None)} if scorer.early_dim else {})
    results = [scorer.embed(images[:1], early=True), scorer.embed(images, early=True)]
    for name in {files.BACKBONE, files.WINOGRAD, files.FUSED} & set(scorer.config["files"]):
        results.append(np.hstack(scorer.graph(name).run({"images": images}, list(parts))))
    pairs = ((got[:, part], expected[: len(got), part]) for got in results for part in parts.values())
    error = float(np.max([feature_error(*pair) for pair in pairs]))
    advice = "" if precision == "fp32" else ": export it in " + ("fp16" if precision == "int8" else "fp32")
    _within(
        error, FEATURE_LIMITS[precision], f"the {precision} features are off by", "of their length" + advice
    )
    drift = None
    if precision == "int8":
        # All features share a large common part, which can hide a serious error.
        drift = _drift(*(reference.query_vectors(both[:, :dim]) for both in (results[1], expected)))
        if scorer.early_dim:
            drift = max(drift, _drift(results[1][:, dim:], expected[:, dim:]))
        _within(drift, DRIFT_LIMIT, "int8 moves an image by", "of the spread between images" + advice)
    head = _head_error(scorer, reference, expected[:, :dim])
    _within(head, HEAD_LIMIT, "the head's outputs are off by", "of the largest logit")
    return Errors(error, drift, head)


def check_classifier(graph: Graph, support: Support, images: Pixels) -> None:
    """The single file must score as the classifier that it was made from."""
    (got,) = graph.run({"images": images[:3]}, ["score"])
    wanted, _ = support.answer(support.engine.embed(images[:3], early=True))
    error = float(np.abs(got - wanted).max() / np.abs(wanted).max(initial=1))
    _within(error, _CLASSIFIER_LIMIT, f"the scores of {files.CLASSIFIER} are off by", "of the largest")


def _drift(rough: Floats, exact: Floats) -> float:
    return float(np.linalg.norm(rough - exact) / (np.linalg.norm(exact - exact.mean(0)) + 1e-12))


def _head_error(scorer: EpisodeScorer, reference: TorchEngine, features: Floats) -> float:
    random = np.random.default_rng(0)
    ours, theirs, errors = scorer.encode(features), reference.encode(features), []
    for episodes, shots, ways, asked in _EPISODES:
        support, queries = (
            random.integers(len(features), size=(episodes, count)) for count in (shots, asked)
        )
        labels = random.dirichlet(np.full(ways, 0.3), (episodes, shots)).astype(np.float32)
        labels[1:, :, 0] = 0  # A class that is only padding.
        logits, _ = reference.score_episodes(theirs, support, queries, "logits", labels)
        scale = np.abs(logits[np.isfinite(logits)]).max(initial=1)
        for score in ("logits", *files.SCORE_OUTPUTS):
            got, best = scorer.score_episodes(ours, support, queries, score, labels)
            wanted, _ = reference.score_episodes(theirs, support, queries, score, labels)
            errors.append(np.abs(got[got != wanted] - wanted[got != wanted]) / scale)
        errors.append(
            (logits.max(-1) - np.take_along_axis(logits, best[..., None], -1)[..., 0]).ravel() / scale
        )
    return float(np.concatenate(errors).max())


def _within(error: float, limit: float, before: str, after: str) -> None:
    if not error <= limit:
        raise ExportError(
            f"nothing was written, because {before} {error:.2%} (the limit is {limit:.1%}) {after}"
        )
