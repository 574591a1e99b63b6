"""Class weights from the codes of a support set."""

import math
from typing import Any

import torch
from torch import Tensor

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher
from hypermix_fast.ops.precision import cast, in_full_precision
from hypermix_fast.ops.rows import clear_padding

_check = signature(codes="E S C", labels="E S N")
_launch = launcher(
    "aggregate_codes.forward", "Tensor codes, Tensor labels, Tensor(a!) out, Tensor(b!)? totals"
)
_grad_codes = launcher(
    "aggregate_codes.grad_codes", "Tensor grad, Tensor labels, Tensor totals, Tensor(a!) out"
)
_grad_labels = launcher(
    "aggregate_codes.grad_labels", "Tensor grad, Tensor codes, Tensor labels, Tensor totals, Tensor(a!) out"
)


def aggregate_codes(codes: Tensor, labels: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Average each class's codes, weighted by soft labels (Eq. 7 of the paper).

    A class with no weight gets zeros, and passes no gradient.

    Args:
        codes: [E, S, C], a vector for each of the S support samples of E episodes.
        labels: [E, S, N], each sample's weight in each of N classes; not negative. A row of zeros is
            padding, and its code is ignored even if it holds NaN.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        [E, N, C], in the dtype of `codes`.
    """
    _check(codes, labels)
    return (_fused if use_triton(backend, codes, labels) else _formula)(codes, labels)


def _formula(codes: Tensor, labels: Tensor) -> Tensor:
    return cast(in_full_precision(_weighted_means, codes, labels), codes.dtype)


def _weighted_means(codes: Tensor, labels: Tensor) -> Tensor:
    totals = torch.threshold(labels.sum(1, keepdim=True), 0.0, math.inf)
    return torch.bmm((labels / totals).mT, clear_padding(codes, labels))


def _forward(ctx: Any, codes: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
    episodes, _, ways = labels.shape
    out = codes.new_empty(episodes, ways, codes.shape[2])
    saved = [] if ctx is None else [labels.new_empty(episodes, ways, dtype=torch.float32)]
    _launch(codes, labels, out, saved[0] if saved else None)
    return out, saved


def _backward(ctx: Any, grad: Tensor, codes: Tensor, labels: Tensor, totals: Tensor) -> Gradients:
    grad_codes, grad_labels = gradient_buffers(ctx, codes, labels)
    if grad_codes is not None:
        _grad_codes(grad, labels, totals, grad_codes)
    if grad_labels is not None:
        _grad_labels(grad, codes, labels, totals, grad_labels)
    return grad_codes, grad_labels


_fused = differentiable(_formula, _forward, _backward, tensors=2)
