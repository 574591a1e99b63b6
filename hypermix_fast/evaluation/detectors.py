"""Detectors: how a query gets the score that says whether it is known.

A detector is the name of a score of the logits (see `ops.score_logits`), or a function of an `EpisodeBatch`.
A function that needs more than features and logits says so in an attribute `needs`: see `NEEDS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.evaluation.embedded import EpisodeBatch

Detector = str | Callable[[EpisodeBatch], ArrayLike]

# In float32 the top probability reaches 1 and the entropy 0, so queries tie. These forms rank the same way.
LOGIT_DETECTORS = {"msp": "log_odds", "entropy": "log_entropy"} | {
    name: name for name in ("log_odds", "log_entropy", "top_logit", "energy")
}
NEEDS = {
    "stages": "the features of every stage of the backbone",
    "gradients": "the gradient of the backbone with respect to the image",
}

# Directions with less than this share of the largest energy are float32 rounding, not data.
RANK_TOLERANCE = 1e-10


def pnml(batch: EpisodeBatch) -> Floats:
    """One minus the pNML regret over log N (Bibas et al., 2021; Eq. 16), on L2-normalised features.

    A few support images span only part of the feature space. A direction outside that span is given the
    energy of the weakest direction inside it. If it were ignored, unfamiliar queries would look the safest.
    """
    support, queries = _unit(batch.support_features), _unit(batch.query_features)
    basis, energy = principal_axes(support.reshape(len(support), -1, support.shape[-1]))
    along, energy = (queries @ basis.mT) ** 2, np.where(energy > 0, energy, np.inf)[:, None]
    outside = (queries**2).sum(-1, keepdims=True) - along.sum(-1, keepdims=True)
    spread = (along / energy).sum(-1, keepdims=True) + outside / energy.min(-1, keepdims=True)
    logits = batch.logits.astype(np.float64)
    log_p = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    # p / (p + p^g (1 - p)) with g = spread / (1 + spread), divided through by p^g so that no p underflows.
    lifted = np.exp(log_p / (1 + spread))
    regret: Floats = np.log((lifted / (lifted - np.expm1(log_p))).sum(-1))
    return np.asarray(1 - regret / np.log(logits.shape[-1]))


@dataclass(frozen=True)
class Mahalanobis:
    """DM (Lee et al., 2018; Eq. 15): the highest Gaussian log-density over classes and backbone stages.

    The classes share one covariance, which is estimated from the support set and so has rank N(K-1) at most.

    Args:
        shrinkage: The covariance gains this many times its mean eigenvalue. With 0, the density is taken
            within the subspace that the covariance spans.
    """

    shrinkage: float = 0.0
    needs: ClassVar[str] = "stages"
    min_shots: ClassVar[int] = 2

    def __post_init__(self) -> None:
        check_range("shrinkage", self.shrinkage, 0)

    def __call__(self, batch: EpisodeBatch) -> Floats:
        stages = zip(batch.support_stages, batch.query_stages, strict=True)
        return np.asarray(np.max([self.log_density(*stage) for stage in stages], axis=0))

    def log_density(self, support: Floats, queries: Floats) -> Floats:
        """The log-density [E, Q] of each query under its best class.

        Args:
            support: One stage's support features [E, N, K, D].
            queries: That stage's query features [E, Q, D].
        """
        support, queries = support.astype(np.float64), queries.astype(np.float64)
        episodes, ways, shots, dim = support.shape
        means = support.mean(2)
        basis, energy = principal_axes((support - means[:, :, None]).reshape(episodes, -1, dim))
        kept, variance = energy > 0, energy / (ways * shots)
        floor = self.shrinkage * variance.sum(-1, keepdims=True) / dim
        variance = np.where(kept, variance + floor, 1)
        along, centres = queries @ basis.mT, means @ basis.mT
        scale = variance[:, None] ** -0.5
        distance = _squared_distances(along * scale, centres * scale)
        volume = (kept * np.log(2 * np.pi * variance)).sum(-1, keepdims=True)
        if self.shrinkage:
            floor = np.maximum(floor, np.finfo(np.float32).tiny)
            across = _squared_distances(queries, means) - _squared_distances(along, centres)
            distance += across / floor[..., None]
            volume += (dim - kept.sum(-1, keepdims=True)) * np.log(2 * np.pi * floor)
        return np.asarray(-(distance.min(-1) + volume) / 2)


@dataclass(frozen=True)
class Odin:
    """ODIN (Liang et al., 2018; Eq. 14): the top probability, after a small step on the image to raise it.

    Args:
        temperature: The logits are divided by this.
        epsilon: How far each pixel moves, on a scale of 0..1.
    """

    temperature: float = 1.0
    epsilon: float = 0.002
    needs: ClassVar[str] = "gradients"

    def __post_init__(self) -> None:
        check_range("the temperature", self.temperature, 1e-6)
        check_range("epsilon", self.epsilon, 0)

    def __call__(self, batch: EpisodeBatch) -> Floats:
        from hypermix_fast.evaluation.torch_detectors import odin_scores

        return odin_scores(batch, self.temperature, self.epsilon)


_NAMED: dict[str, Detector] = {"pnml": pnml, "dm": Mahalanobis(), "odin": Odin()}
DETECTORS = (*LOGIT_DETECTORS, *_NAMED)


def needs_of(detector: Detector | None) -> str | None:
    """The key of `NEEDS` that a detector declares, if any."""
    needs: str | None = getattr(None if detector is None else _resolved(detector), "needs", None)
    if needs is not None:
        check_choice("a detector's needs", needs, NEEDS)
    return needs


def prepare(detector: Detector | None, engine: Engine, n_shot: int) -> tuple[Detector, Engine]:
    """Resolve a detector's name and give the engine that it needs, or say why it cannot run."""
    detector = _resolved(engine.default_score if detector is None else detector)
    if (needs := needs_of(detector)) and getattr(engine, "backbone", None) is None:
        raise InputError(
            f"this detector needs {NEEDS[needs]}, which an exported model or bare features cannot give: "
            "use the saved model"
        )
    if n_shot < (fewest := getattr(detector, "min_shots", 1)):
        raise InputError(f"this detector needs at least {fewest} shots, and the test has {n_shot}")
    if needs == "stages":
        from hypermix_fast.evaluation.torch_detectors import StageEngine

        return detector, StageEngine(engine)
    return detector, engine


def _resolved(detector: Detector) -> Detector:
    if isinstance(detector, type) or not (isinstance(detector, str) or callable(detector)):
        raise InputError(
            f"a detector is a name, a function or an instance such as hm.Odin(), not {detector!r}"
        )
    if not isinstance(detector, str):
        return detector
    name = detector.replace("-", "_").lower()
    check_choice("the detector", name, DETECTORS)
    return LOGIT_DETECTORS.get(name) or _NAMED[name]


def principal_axes(rows: Floats) -> tuple[Floats, Floats]:
    """rows [E, S, D] -> unit axes [E, R, D] and the eigenvalues [E, R] of rows' rows; zeros past the rank."""
    wide = rows.shape[1] <= rows.shape[2]
    energy, vectors = np.linalg.eigh(rows @ rows.mT if wide else rows.mT @ rows)
    kept = energy > RANK_TOLERANCE * energy[:, -1:]
    axes = vectors.mT @ rows / np.sqrt(np.where(kept, energy, 1))[..., None] if wide else vectors.mT
    return axes * kept[..., None], energy * kept


def _unit(features: Floats) -> Floats:
    features = features.astype(np.float64)
    return np.asarray(features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12))


def _squared_distances(first: Floats, second: Floats) -> Floats:
    """[E, A, D], [E, B, D] -> [E, A, B]"""
    return np.asarray((first**2).sum(-1)[..., None] + (second**2).sum(-1)[:, None] - 2 * first @ second.mT)
