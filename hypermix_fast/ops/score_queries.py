"""Scores and predictions of queries under each episode's linear classifier."""

from torch import Tensor

from hypermix_fast.errors import check_choice
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.logits import SCORES, Score, class_logits, score_logits

_check = signature(features="E Q D", weights="E N>0 D+1")


def score_queries(
    features: Tensor, weights: Tensor, score: Score = "msp", *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Classify queries, and score how likely each is to belong to a known class.

    features [E, Q, D], weights [E, N, D+1] with the bias last -> (score [E, Q] in float32 or wider,
    prediction [E, Q] in int64). A class whose bias is -inf is padding.
    """
    _check(features, weights)
    check_choice("score", score, SCORES)
    use_triton(backend, features, weights)
    return score_logits(class_logits(features, weights), score)
