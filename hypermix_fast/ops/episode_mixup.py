"""Mixup within each episode, of samples and of their labels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import check_indices, signature
from hypermix_fast.ops.fused import gradient_buffers, launcher, needs_grad
from hypermix_fast.ops.precision import cast, widen

_check = signature(x="E P ...", y="E P N", first="E M: index", second="E M: index", lam="E M")
_PAIRS = "Tensor first, Tensor second"
_forward = launcher(
    "episode_mixup.forward", f"Tensor x, Tensor y, {_PAIRS}, Tensor lam, Tensor(a!) x_out, Tensor(b!) y_out"
)
_grad_rows = launcher("episode_mixup.grad_rows", f"Tensor grad, {_PAIRS}, Tensor lam, Tensor(a!) out")
_grad_lam = launcher(
    "episode_mixup.grad_lam", f"Tensor x, Tensor y, {_PAIRS}, Tensor grad_x, Tensor grad_y, Tensor(a!) out"
)


def episode_mixup(
    x: Tensor, y: Tensor, first: Tensor, second: Tensor, lam: Tensor, *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Mix pairs of each episode's rows: `lam * row[first] + (1 - lam) * row[second]`, for x and for y.

    x [E, P, ...], y [E, P, N], first [E, M], second [E, M], lam [E, M] -> ([E, M, ...], [E, M, N]),
    in the dtypes of x and y.
    """
    _check(x, y, first, second, lam)
    check_indices("first", first, x.shape[1])
    check_indices("second", second, x.shape[1])
    if not use_triton(backend, x, y, lam):
        return _formula(x, y, first, second, lam)
    inputs = x, y, lam, first, second
    return _Fused.apply(*inputs) if needs_grad(x, y, lam) else _fused(*inputs)


def _formula(x: Tensor, y: Tensor, first: Tensor, second: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    episodes, pool = x.shape[:2]
    rows = torch.arange(episodes * pool, device=x.device).view(episodes, pool)
    pairs = rows.gather(1, torch.stack([first, second], -1).flatten(1)).view(-1, 2)
    lam = widen(lam)
    shares = torch.stack([lam, 1 - lam], -1).view(-1, 2)
    return _mix(x, pairs, shares, lam.shape[1]), _mix(y, pairs, shares, lam.shape[1])


def _mix(x: Tensor, pairs: Tensor, shares: Tensor, mixes: int) -> Tensor:
    episodes, pool, *row = x.shape
    table = widen(x).reshape(episodes * pool, math.prod(row))
    mixed = embedding_bag(pairs, table, mode="sum", per_sample_weights=cast(shares, table.dtype))
    return cast(mixed, x.dtype).view(episodes, mixes, *row)


def _fused(x: Tensor, y: Tensor, lam: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    mixed = x.new_empty(*lam.shape, *x.shape[2:]), y.new_empty(*lam.shape, y.shape[2])
    _forward(x, y, first, second, lam, *mixed)
    return mixed


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, lam: Tensor, first: Tensor, second: Tensor
    ) -> tuple[Tensor, Tensor]:
        mixed = _fused(x, y, lam, first, second)
        # Mixed labels must not ask for a gradient just because the samples do, nor the other way round.
        constant = [out for out, source in zip(mixed, (x, y), strict=True) if not source.requires_grad]
        if constant and not lam.requires_grad:
            ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, y, lam, first, second)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor | None, grad_y: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, lam, first, second = ctx.saved_tensors
        grads = gradient_buffers(ctx, x, y, lam)
        for place, grad in enumerate((grad_x, grad_y)):
            if grad is None:
                grads[place] = None
            elif grads[place] is not None:
                _grad_rows(grad, first, second, lam, grads[place])
        if grads[2] is not None:
            # An output that the loss never used adds nothing, like one whose rows are empty.
            nothing = y[..., :0]
            x, grad_x = (nothing, nothing) if grad_x is None else (x, grad_x)
            y, grad_y = (nothing, nothing) if grad_y is None else (y, grad_y)
            _grad_lam(x, y, first, second, grad_x, grad_y, grads[2])
        return *grads, None, None
