"""The "log_entropy" score for format-1 exports, whose graphs do not have it."""

import numpy as np

from hypermix_fast.common.arrays import Floats

_NO_RIVAL = -1e30  # Stands in for a logit of -inf, as in the graphs.


def log_entropy(logits: Floats) -> Floats:
    """Logits [..., N] -> minus the log of their softmax's entropy [...].

    With g the other logits minus the top one, and r the sum of exp(g), the entropy is
    log(1 + r) - sum(g exp(g)) / (1 + r). The largest exp(g) is factored out, because it can underflow.
    """
    padded = np.concatenate([logits, np.full_like(logits[..., :1], -np.inf)], -1, dtype=np.float64)
    ranked = np.sort(padded.clip(_NO_RIVAL), -1)
    gaps = ranked[..., :-1] - ranked[..., -1:]
    odds = np.exp(gaps - gaps[..., -1:])
    total, largest = odds.sum(-1), gaps[..., -1]
    rest = total * np.exp(largest.clip(-700))
    scaled = total * np.log1p(rest) / rest - (odds * gaps).sum(-1) / (1 + rest)
    return np.asarray(-largest - np.log(scaled), np.float32)
