"""Detectors: how a query gets its score. Those of the logits alone are in `ops.score_logits`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.engines.engine import Engine
from hypermix_fast.evaluation.embedded import EpisodeBatch

if TYPE_CHECKING:
    from hypermix_fast.engines.torch_engine import TorchEngine

Detector = str | Callable[[EpisodeBatch], ArrayLike]

# In float32 the top probability reaches 1 and ties. Its log-odds rank the same way, and do not.
LOGIT_DETECTORS = {"msp": "log_odds"} | {
    name: name for name in ("log_odds", "top_logit", "entropy", "energy")
}

# Directions with less than this share of the largest energy are float32 rounding, not data.
RANK_TOLERANCE = 1e-10


def pnml(batch: EpisodeBatch) -> Floats:
    """One minus the pNML regret over log N (Bibas et al., 2021; Eq. 16), on L2-normalised features."""
    support, queries = _unit(batch.support_features), _unit(batch.query_features)
    basis, energy = principal_axes(support.reshape(len(support), -1, support.shape[-1]))
    spread = ((queries @ basis.mT) ** 2 / np.where(energy > 0, energy, 1)[:, None]).sum(-1, keepdims=True)
    logits = batch.logits.astype(np.float64)
    log_p = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    # p / (p + p^g (1 - p)) with g = spread / (1 + spread), divided through by p^g so that no p underflows.
    lifted = np.exp(log_p / (1 + spread))
    regret: Floats = np.log((lifted / (lifted - np.expm1(log_p))).sum(-1))
    return np.asarray(1 - regret / np.log(logits.shape[-1]))


@dataclass(frozen=True)
class Mahalanobis:
    """DM (Lee et al., 2018; Eq. 15): the highest Gaussian log-density over classes and backbone stages.

    Classes share a covariance of rank N(K-1) at most. Without `shrinkage` the density lives in that
    subspace; with it, the covariance gains `shrinkage` times its mean eigenvalue.
    """

    shrinkage: float = 0.0

    def __post_init__(self) -> None:
        check_range("shrinkage", self.shrinkage, 0)

    def __call__(self, batch: EpisodeBatch) -> Floats:
        from hypermix_fast.evaluation.torch_detectors import StageEngine

        engine = batch.embedded.engine
        assert isinstance(engine, StageEngine)
        stages = zip(engine.split(batch.support_features), engine.split(batch.query_features), strict=True)
        return np.asarray(np.max([self.log_density(*stage) for stage in stages], axis=0))

    def log_density(self, support: Floats, queries: Floats) -> Floats:
        """support [E, N, K, D], queries [E, Q, D] -> the best class's log-density [E, Q]."""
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
    """ODIN (Liang et al., 2018; Eq. 14): MSP at a temperature, after a step of `epsilon` that raises it."""

    temperature: float = 1.0
    epsilon: float = 0.002

    def __post_init__(self) -> None:
        check_range("the temperature", self.temperature, 1e-6)
        check_range("epsilon", self.epsilon, 0)

    def __call__(self, batch: EpisodeBatch) -> Floats:
        from hypermix_fast.evaluation.torch_detectors import odin_scores

        return odin_scores(batch, self.temperature, self.epsilon)


_NAMED: dict[str, Detector] = {"pnml": pnml, "dm": Mahalanobis(), "odin": Odin()}
DETECTORS = (*LOGIT_DETECTORS, *_NAMED)


def prepare(detector: Detector | None, engine: Engine, n_shot: int) -> tuple[Detector, Engine]:
    """Resolve a detector's name and give the engine that it needs, or say why it cannot run."""
    detector = detector or engine.default_score
    if isinstance(detector, str):
        detector = detector.replace("-", "_").lower()
        check_choice("the detector", detector, DETECTORS)
        detector = LOGIT_DETECTORS.get(detector) or _NAMED[detector]
    if isinstance(detector, Odin):
        _with_backbone(engine, "ODIN needs the gradient of the backbone with respect to the image")
    if isinstance(detector, Mahalanobis):
        whole = _with_backbone(engine, "DM needs the features of every stage of the backbone")
        if n_shot < 2:
            raise InputError("DM needs at least 2 shots, to estimate a covariance")
        from hypermix_fast.evaluation.torch_detectors import StageEngine

        return detector, StageEngine(whole)
    return detector, engine


def principal_axes(rows: Floats) -> tuple[Floats, Floats]:
    """rows [E, S, D] -> unit axes [E, R, D] and the eigenvalues [E, R] of rows' rows; zeros past the rank."""
    wide = rows.shape[1] <= rows.shape[2]
    energy, vectors = np.linalg.eigh(rows @ rows.mT if wide else rows.mT @ rows)
    kept = energy > RANK_TOLERANCE * energy[:, -1:]
    axes = vectors.mT @ rows / np.sqrt(np.where(kept, energy, 1))[..., None] if wide else vectors.mT
    return axes * kept[..., None], energy * kept


def _with_backbone(engine: Engine, need: str) -> "TorchEngine":
    if getattr(engine, "backbone", None) is None:
        raise InputError(f"{need}, which an exported model or bare features cannot give: use the saved model")
    return engine  # type: ignore[return-value]


def _unit(features: Floats) -> Floats:
    features = features.astype(np.float64)
    return np.asarray(features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12))


def _squared_distances(first: Floats, second: Floats) -> Floats:
    """[E, A, D], [E, B, D] -> [E, A, B]"""
    return np.asarray((first**2).sum(-1)[..., None] + (second**2).sum(-1)[:, None] - 2 * first @ second.mT)
