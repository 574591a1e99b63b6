"""Class probabilities that are as sure as cross-validation shows the classifier to be right."""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.prediction.folds import FOLDS


def softmax(logits: Floats, temperature: float) -> Floats:
    """Logits [Q, N] -> probabilities [Q, N]."""
    odds = np.exp((logits - logits.max(1, keepdims=True)) / temperature)
    return np.asarray(odds / odds.sum(1, keepdims=True))


def fit_temperature(own: Floats, top: Floats, sizes: Indices) -> float:
    """The temperature with the least log loss on held-out images, whose classes have these `sizes` [n].

    `own` [n] is the logit of each image's class, and `top` [n, K] its largest logits in falling order.
    """
    own, top = own - top[:, 0].astype(np.float64), top - top[:, :1].astype(np.float64)
    # Half a mistake is added, on the nearest wrong class, so that folds with none do not claim certainty.
    rival = np.where(own < 0, 0, top[:, 1])
    target = np.mean(own + (rival - own) * 0.5 / (len(own) + 2))
    # At the least loss, the expected logit equals the target. It falls as the temperature rises.
    low, high = (max(-top.mean(), 1e-12) * factor for factor in (1e-3, 1e2))
    for _ in range(16):
        middle = np.sqrt(low * high)
        too_sure = (softmax(top, middle) * top).sum(1).mean() > target
        low, high = (middle, high) if too_sure else (low, middle)
    # The folds had fewer images than the classifier has. This factor was chosen on validation classes.
    return float(middle * np.sqrt(1 - np.mean(1 / np.minimum(sizes, FOLDS))))
