"""Class weights from the codes of a support set."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.fused import gradient_buffers, launcher, needs_grad
from hypermix_fast.ops.precision import cast, in_full_precision

_check = signature(codes="E S C", labels="E S N")
_forward = launcher(
    "aggregate_codes.forward", "Tensor codes, Tensor labels, Tensor(a!) out, Tensor(b!)? totals"
)
_grad_codes = launcher(
    "aggregate_codes.grad_codes", "Tensor grad, Tensor labels, Tensor totals, Tensor(a!) out"
)
_grad_labels = launcher(
    "aggregate_codes.grad_labels", "Tensor grad, Tensor codes, Tensor labels, Tensor totals, Tensor(a!) out"
)


def aggregate_codes(codes: Tensor, labels: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Average each class's codes, weighted by soft labels (Eq. 7).

    codes [E, S, C], labels [E, S, N] -> [E, N, C] in the dtype of `codes`. Labels are not negative.
    A class with no weight gets zeros, and passes no gradient.
    """
    _check(codes, labels)
    if not use_triton(backend, codes, labels):
        return cast(in_full_precision(_formula, codes, labels), codes.dtype)
    return _Fused.apply(codes, labels) if needs_grad(codes, labels) else _fused(codes, labels, None)


def _formula(codes: Tensor, labels: Tensor) -> Tensor:
    totals = torch.threshold(labels.sum(1, keepdim=True), 0.0, math.inf)
    return torch.bmm((labels / totals).mT, codes)


def _fused(codes: Tensor, labels: Tensor, totals: Tensor | None) -> Tensor:
    out = codes.new_empty(codes.shape[0], labels.shape[2], codes.shape[2])
    _forward(codes, labels, out, totals)
    return out


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, codes: Tensor, labels: Tensor) -> Tensor:
        totals = labels.new_empty(labels.shape[0], labels.shape[2], dtype=torch.float32)
        out = _fused(codes, labels, totals)
        ctx.save_for_backward(codes, labels, totals)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, labels, totals = ctx.saved_tensors
        grad_codes, grad_labels = gradient_buffers(ctx, codes, labels)
        if grad_codes is not None:
            _grad_codes(grad, labels, totals, grad_codes)
        if grad_labels is not None:
            _grad_labels(grad, codes, labels, totals, grad_labels)
        return grad_codes, grad_labels
