"""Class weights from the codes of a support set."""

import math
from typing import Any

import torch
from torch import Tensor

from hypermix_fast.ops import rules
from hypermix_fast.ops.backend import Backend, router
from hypermix_fast.ops.checks import has_values
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher
from hypermix_fast.ops.precision import cast, in_full_precision, widen
from hypermix_fast.ops.rows import clear_padding

_SMALL = 1 << 18  # codes

_route = router(rules.aggregate_codes, codes="E S C", labels="E S N")
_launch = launcher(
    "aggregate_codes.forward", "Tensor codes, Tensor labels, Tensor(a!) out, Tensor(b!)? scales"
)
_finish = launcher("aggregate_codes.finish", "Tensor codes, Tensor labels, Tensor(a!) out, Tensor totals")
_launch_backward = launcher(
    "aggregate_codes.backward",
    "Tensor grad, Tensor codes, Tensor labels, Tensor scales, "
    "Tensor(a!)? grad_codes, Tensor(b!)? grad_labels",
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
    route = _route(backend, codes, labels)
    if route == "kernel":
        return _fused(codes, labels)
    if route == "matmul" and codes.dtype is torch.float32 and not labels.requires_grad:
        return _around_matmul(codes, widen(labels))
    return _formula(codes, labels)


def _formula(codes: Tensor, labels: Tensor) -> Tensor:
    return cast(in_full_precision(_weighted_means, codes, labels), codes.dtype)


def _weighted_means(codes: Tensor, labels: Tensor) -> Tensor:
    totals = labels.sum(1, True)
    if has_values(codes) and codes.numel() <= _SMALL:
        # Padding that needs care shows as NaN in the result. At this size, that is the cheapest test.
        means = torch.bmm((labels / totals).transpose(1, 2), codes)
        if math.isfinite(means.sum().item()):
            return means
    return torch.bmm(_shares(labels, totals).mT, clear_padding(codes, labels))


def _shares(labels: Tensor, totals: Tensor) -> Tensor:
    return labels / torch.threshold(totals, 0.0, math.inf)  # so a class with no weight gets zeros


def _forward(ctx: Any, codes: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
    episodes, _, ways = labels.shape
    out = codes.new_empty(episodes, ways, codes.shape[2])
    saved = [] if ctx is None else [labels.new_empty(episodes, ways, dtype=torch.float32)]
    _launch(codes, labels, out, saved[0] if saved else None)
    return out, saved


def _backward(ctx: Any, grad: Tensor, codes: Tensor, labels: Tensor, scales: Tensor) -> Gradients:
    grads = gradient_buffers(ctx, codes, labels)
    _launch_backward(grad, codes, labels, scales, *grads)
    return grads


def _matmul_forward(ctx: Any, codes: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The formula would copy all the codes to clear their padding. The kernel that divides sees to it."""
    out, totals = in_full_precision(torch.bmm, labels.mT, codes), labels.sum(1)
    _finish(codes, labels, out, totals)
    return out, [totals]


def _matmul_backward(ctx: Any, grad: Tensor, codes: Tensor, labels: Tensor, totals: Tensor) -> Gradients:
    return in_full_precision(torch.bmm, _shares(labels, totals[:, None]), grad), None


_fused = differentiable(_formula, _forward, _backward, tensors=2)
_around_matmul = differentiable(_formula, _matmul_forward, _matmul_backward, tensors=2)
