"""From the metrics of single tasks to means with 95% intervals. Every figure is in percent."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bench.photos.sets import Photos, Task
from hypermix_fast.evaluation.metrics import auroc

Metrics = dict[str, Any]
_RESAMPLES = 1000


def quality(best: np.ndarray, scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The known queries whose nearest class is wrong, and how well the scores tell known from unknown."""
    known = truth >= 0
    return {
        "error": 100 * float(np.mean(best[known] != truth[known])),
        "auroc": 100 * float(auroc(scores[known], scores[~known])),
    }


def named(method: str, metrics: Metrics) -> Metrics:
    return {f"{method} {metric}": value for metric, value in metrics.items()}


def over_tasks(
    sets: Iterable[Photos],
    shots: int,
    draws: int,
    measure: Callable[[Photos, Task], Metrics],
    derive: Callable[[Metrics], Metrics] = dict,
) -> dict[str, dict[str, list[float]]]:
    """Each figure's [value, half-width of its interval]: by "SET, N ways", by "SET" and for the "mean".

    A set is the mean of its numbers of ways, and "mean" that of the sets. `derive` turns mean metrics into
    figures, such as a ratio. Its arrays hold the real mean in row 0, and resampled means in the other rows.
    """
    rng, by_ways, by_set = np.random.default_rng(0), {}, {}
    for photos in sets:
        cells = {
            f"{photos.name}, {ways} ways": _resampled(
                [measure(photos, task) for task in photos.tasks(ways, shots, draws)], rng
            )
            for ways in photos.ways
        }
        by_ways |= cells
        by_set[photos.name] = _mean(list(cells.values()))
    return {
        group: {
            name: [round(float(value), 3) for value in (means[0], 1.96 * means[1:].std())]
            for name, means in derive(metrics).items()
        }
        for group, metrics in ({"mean": _mean(list(by_set.values()))} | by_set | by_ways).items()
    }


def _resampled(tasks: list[Metrics], rng: np.random.Generator) -> Metrics:
    """All metrics are resampled with the same tasks, so that the interval of a difference is a paired one."""
    even = np.full(len(tasks), 1 / len(tasks))
    weights = np.vstack([even, rng.multinomial(len(tasks), even, _RESAMPLES) / len(tasks)])
    return {name: weights @ np.array([task[name] for task in tasks]) for name in tasks[0]}


def _mean(groups: list[Metrics]) -> Metrics:
    return {name: np.mean([group[name] for group in groups], 0) for name in groups[0]}
