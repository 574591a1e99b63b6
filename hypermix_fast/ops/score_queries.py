"""Scores and predictions of queries under each episode's linear classifier."""

from typing import Any

import torch
from torch import Tensor

from hypermix_fast.common.errors import check_choice
from hypermix_fast.ops import rules
from hypermix_fast.ops.backend import Backend, router
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher, score_buffers
from hypermix_fast.ops.logits import SCORES, Score, class_logits, score_logits
from hypermix_fast.ops.softmax_max import fused_scores

_route = router(rules.score_queries, features="E Q D", weights="E N>0 D+1")
_launch = launcher(
    "score_queries.forward",
    "Tensor features, Tensor weights, str score, "
    "Tensor(a!) scores, Tensor(b!) predictions, Tensor(c!)? slopes",
)
_launch_backward = launcher(
    "score_queries.backward",
    "Tensor grad, Tensor slopes, Tensor features, Tensor weights, "
    "Tensor(a!)? grad_features, Tensor(b!)? grad_weights",
)


def score_queries(
    features: Tensor, weights: Tensor, score: Score = "msp", *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Classify queries, and score how likely each is to belong to a known class.

    Args:
        features: [E, Q, D], the features of Q queries in each of E episodes.
        weights: [E, N, D+1], the D weights and then the bias of each of N classes. A class whose bias is
            -inf is padding.
        score: "msp" (the top softmax probability), "log_odds" (its log-odds) or "top_logit".
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        The score [E, Q] in float32 or wider, where higher means more likely known, and the prediction
        [E, Q] in int64.
    """
    route = _route(backend, features, weights)
    check_choice("score", score, SCORES)
    if route == "matmul":
        return fused_scores(class_logits(features, weights), score)
    return (_fused if route == "kernel" else _formula)(features, weights, score)


def _formula(features: Tensor, weights: Tensor, score: Score) -> tuple[Tensor, Tensor]:
    return score_logits(class_logits(features, weights), score)


def _forward(
    ctx: Any, features: Tensor, weights: Tensor, score: Score
) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
    shape = features.shape[:2]
    results = score_buffers(features, shape)
    saved = [] if ctx is None else [features.new_empty(*shape, weights.shape[1], dtype=torch.float32)]
    _launch(features, weights, score, *results, saved[0] if saved else None)
    return results, saved


def _backward(
    ctx: Any, grad: Tensor, _: None, features: Tensor, weights: Tensor, slopes: Tensor, score: Score
) -> Gradients:
    grads = gradient_buffers(ctx, features, weights)
    _launch_backward(grad, slopes, features, weights, *grads)
    return grads


_fused = differentiable(_formula, _forward, _backward, tensors=2)
