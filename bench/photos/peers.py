"""The baselines. Each gives the queries' nearest classes, and scores that are higher for known photos."""

from itertools import product
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

Answers = tuple[np.ndarray, np.ndarray]


class Logistic(NamedTuple):
    """`early` is the early features' spread as a share of the usual ones'. `c` is scikit-learn's C."""

    c: float
    early: float


GRID = [Logistic(*values) for values in product((10, 100, 1000, 10000), (0, 0.5))]


def nearest_mean(support: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> Answers:
    support = normalize(support)
    means = [support[labels == label].mean(0) for label in range(labels.max() + 1)]
    return _top(normalize(queries) @ normalize(means).T)


def nearest_neighbour(support: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> Answers:
    rows, cosines = _top(normalize(queries) @ normalize(support).T)
    return labels[rows], cosines


def logistic(
    support: np.ndarray, labels: np.ndarray, queries: np.ndarray, dim: int, settings: Logistic
) -> dict[str, Answers]:
    """The answers by each of two scores. Columns from `dim` on are the early features."""
    both, count = np.concatenate([support, queries]), len(support)
    x = normalize(both[:, :dim])
    if settings.early and both.shape[1] > dim:
        early = normalize(both[:, dim:])
        early -= early[:count].mean(0)
        x = np.hstack(
            [x, early * settings.early * np.sqrt(x[:count].var(0).sum() / early[:count].var(0).sum())]
        )
    # Penalised weights lie in the support's span, so fitting there is exact, and faster.
    x = x @ np.linalg.qr(x[:count].T)[0]
    model = LogisticRegression(C=settings.c, max_iter=1000, tol=min(1e-4, 0.01 / settings.c))
    model.fit(x[:count], labels)
    return {
        "logit": _top(model.decision_function(x[count:])),
        "probability": _top(model.predict_proba(x[count:])),
    }


def _top(values: np.ndarray) -> Answers:
    return values.argmax(1), values.max(1)
