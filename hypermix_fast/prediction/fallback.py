"""Thresholds that training stores in a model, for support sets too small to give their own."""

from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import EpisodeSampler, Indices
from hypermix_fast.engines.engine import Engine
from hypermix_fast.prediction.support import Support, choose_score
from hypermix_fast.prediction.threshold import MIN_SHOTS

HISTORY_KEY = "thresholds"

_KEEP = (0.001, 0.1, 0.3, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999)
_WAYS = (1, 2, 5, 10, 20, 50)
_SCORES = 4000


def measure_fallback(engine: Engine, features: Floats, labels: Indices) -> dict[str, Any]:
    """What known images score in the smallest episodes. The features [n, D] are of validation classes."""
    table, classes = engine.encode(features), len(np.unique(labels))
    cases = []
    for ways in (ways for ways in _WAYS if ways <= classes):
        score, by_shots = choose_score(engine, ways), []
        for shots in range(1, MIN_SHOTS):
            sampler = EpisodeSampler(labels, n_way=max(2, ways), n_shot=shots, n_query=1, n_unknown=0)
            episodes = sampler.sample(_SCORES // ways, np.random.default_rng(0))
            scores, _ = engine.score_episodes(
                table, episodes.support[:, :ways], episodes.queries[:, :ways], score
            )
            by_shots.append(np.quantile(scores, 1 - np.array(_KEEP)).tolist())
        cases.append({"ways": ways, "score": score, "by_shots": by_shots})
    return {"image_size": engine.image_size, "keep": list(_KEEP), "cases": cases}


def stored_threshold(support: Support, keep: float) -> float | None:
    """The model's threshold for the nearest number of ways, if it has one for this score and image size."""
    stored = support.engine.history.get(HISTORY_KEY)
    if not stored or stored["image_size"] != support.engine.image_size:
        return None
    cases = [case for case in stored["cases"] if case["score"] == support.score]
    if not cases:
        return None
    case = min(cases, key=lambda case: abs(np.log(case["ways"] / support.ways)))
    by_shots = np.array([np.interp(keep, stored["keep"], values) for values in case["by_shots"]])
    return float(by_shots[support.without_copies()[0].sizes - 1].mean())
