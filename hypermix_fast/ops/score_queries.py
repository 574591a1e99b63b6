"""Scores and predictions of queries under each episode's linear classifier."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hypermix_fast.common.errors import check_choice
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.fused import gradient_buffers, launcher, needs_grad, score_buffers
from hypermix_fast.ops.logits import SCORES, Score, class_logits, score_logits

_check = signature(features="E Q D", weights="E N>0 D+1")
_forward = launcher(
    "score_queries.forward",
    "Tensor features, Tensor weights, str score, "
    "Tensor(a!) scores, Tensor(b!) predictions, Tensor(c!)? slopes",
)
_backward = launcher(
    "score_queries.backward",
    "Tensor grad, Tensor slopes, Tensor features, Tensor weights, "
    "Tensor(a!)? grad_features, Tensor(b!)? grad_weights",
)


def score_queries(
    features: Tensor, weights: Tensor, score: Score = "msp", *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Classify queries, and score how likely each is to belong to a known class.

    features [E, Q, D], weights [E, N, D+1] with the bias last -> (score [E, Q] in float32 or wider,
    prediction [E, Q] in int64). A class whose bias is -inf is padding.
    """
    _check(features, weights)
    check_choice("score", score, SCORES)
    if not use_triton(backend, features, weights):
        return score_logits(class_logits(features, weights), score)
    inputs = features, weights, score
    return _Fused.apply(*inputs) if needs_grad(features, weights) else _fused(*inputs, None)


def _fused(features: Tensor, weights: Tensor, score: Score, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
    results = score_buffers(features, features.shape[:2])
    _forward(features, weights, score, *results, slopes)
    return results


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor, score: Score) -> tuple[Tensor, Tensor]:
        slopes = features.new_empty(*features.shape[:2], weights.shape[1], dtype=torch.float32)
        results = _fused(features, weights, score, slopes)
        ctx.set_materialize_grads(False)  # or autograd launches a kernel to fill the prediction's with zeros
        ctx.save_for_backward(slopes, features, weights)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        slopes, features, weights = ctx.saved_tensors
        grads = gradient_buffers(ctx, features, weights)
        _backward(grad, slopes, features, weights, *grads)
        return *grads, None
