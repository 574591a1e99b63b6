"""Mixup within each episode, of samples and of their labels."""

import math
from typing import Any

import torch
from torch import Tensor

from hypermix_fast.ops.backend import Backend, router
from hypermix_fast.ops.checks import check_indices, has_values
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher
from hypermix_fast.ops.precision import cast, widen
from hypermix_fast.ops.rows import sum_rows

Pair = tuple[Tensor, Tensor]

_route = router(x="E P ...", y="E P N", first="E M: index", second="E M: index", lam="E M")
_PAIRS = "Tensor first, Tensor second"
_launch = launcher(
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

    Args:
        x: [E, P, ...], a pool of P samples (images or features) for each of E episodes.
        y: [E, P, N], their soft labels.
        first: [E, M], the index in the pool of each mix's first sample.
        second: [E, M], the index of its second sample.
        lam: [E, M], the weight of the first sample.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        The mixed samples [E, M, ...] and labels [E, M, N], in the dtypes of x and y.
    """
    route = _route(backend, x, y, first, second, lam)
    check_indices("first", first, x.shape[1])
    check_indices("second", second, x.shape[1])
    if route == "kernel":
        return _fused(x, y, lam, first, second)
    return (_on_cpu if has_values(x) and not lam.requires_grad else _formula)(x, y, lam, first, second)


def _formula(x: Tensor, y: Tensor, lam: Tensor, first: Tensor, second: Tensor) -> Pair:
    ones, others = _flat_indices(x, first), _flat_indices(x, second)

    def mix(source: Tensor) -> Tensor:
        table = _table(source)
        share = cast(lam, table.dtype).reshape(-1, 1)
        return _like(source, table.index_select(0, others).lerp(table.index_select(0, ones), share), lam)

    return mix(x), mix(y)


def _flat_indices(x: Tensor, indices: Tensor) -> Tensor:
    """Indices into each episode's pool, as indices into `_table(x)`. `gather` checks their range."""
    episodes, pool = x.shape[:2]
    return torch.arange(episodes * pool, device=x.device).view(episodes, pool).gather(1, indices).flatten()


def _table(x: Tensor) -> Tensor:
    episodes, rows, *row = x.shape
    return widen(x).reshape(episodes * rows, math.prod(row))


def _like(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """The inverse of `_table`, with as many rows in each episode as `rows` has."""
    return cast(table, x.dtype).view(*rows.shape[:2], *x.shape[2:])


def _cpu_forward(
    ctx: Any, x: Tensor, y: Tensor, lam: Tensor, first: Tensor, second: Tensor
) -> tuple[Pair, list[Tensor]]:
    """Each mix is written in one pass, where the formula takes three."""
    pairs = _flat_indices(x, torch.stack([first, second], -1).flatten(1))
    lam = widen(lam)
    shares, starts = torch.stack([lam, 1 - lam], -1).flatten(), torch.arange(0, len(pairs), 2, device="cpu")

    def mix(source: Tensor) -> Tensor:
        table = _table(source)
        # Detached, as autograd would refuse an in-place change to a view that was made in here.
        return _like(source, sum_rows(table, pairs, starts, cast(shares, table.dtype)), lam).detach()

    return _mark_constants(ctx, (mix(x), mix(y))), [pairs, shares]


def _cpu_backward(ctx: Any, grad_x: Tensor | None, grad_y: Tensor | None, *saved: Tensor) -> Gradients:
    x, y, _, _, _, pairs, shares = saved
    rows, uses = pairs.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(x.shape[0] * x.shape[1], device="cpu"))
    grads: list[Tensor | None] = [None] * 5
    for place, (source, grad) in enumerate([(x, grad_x), (y, grad_y)]):
        if grad is not None:
            table = _table(grad).contiguous()
            sums = sum_rows(table, uses // 2, starts, cast(shares[uses], table.dtype))
            grads[place] = _like(source, sums, source)
    return grads


def _forward(
    ctx: Any, x: Tensor, y: Tensor, lam: Tensor, first: Tensor, second: Tensor
) -> tuple[Pair, list[Tensor]]:
    mixed = x.new_empty(*lam.shape, *x.shape[2:]), y.new_empty(*lam.shape, y.shape[2])
    _launch(x, y, first, second, lam, *mixed)
    return _mark_constants(ctx, mixed), []


def _mark_constants(ctx: Any, mixed: Pair) -> Pair:
    """Mixed labels must not ask for a gradient just because the samples do, nor the other way round."""
    if ctx is not None and not ctx.needs_input_grad[2]:
        for place in range(2):
            if not ctx.needs_input_grad[place]:
                ctx.mark_non_differentiable(mixed[place])
    return mixed


def _backward(ctx: Any, grad_x: Tensor | None, grad_y: Tensor | None, *inputs: Tensor) -> Gradients:
    x, y, lam, first, second = inputs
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


_on_cpu = differentiable(_formula, _cpu_forward, _cpu_backward, tensors=5)
_fused = differentiable(_formula, _forward, _backward, tensors=5)
