"""Mixup within each episode, of samples and of their labels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import check_indices, signature
from hypermix_fast.ops.precision import cast, widen

_check = signature(x="E P ...", y="E P N", first="E M: index", second="E M: index", lam="E M")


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
    use_triton(backend, x, y, lam)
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
