"""Class weights from the codes of a support set."""

import math

import torch
from torch import Tensor

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.precision import cast, in_full_precision

_check = signature(codes="E S C", labels="E S N")


def aggregate_codes(codes: Tensor, labels: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Average each class's codes, weighted by soft labels (Eq. 7).

    codes [E, S, C], labels [E, S, N] -> [E, N, C] in the dtype of `codes`. Labels are not negative.
    A class with no weight gets zeros, and passes no gradient.
    """
    _check(codes, labels)
    use_triton(backend, codes, labels)
    return cast(in_full_precision(_formula, codes, labels), codes.dtype)


def _formula(codes: Tensor, labels: Tensor) -> Tensor:
    totals = torch.threshold(labels.sum(1, keepdim=True), 0.0, math.inf)
    return torch.bmm((labels / totals).mT, codes)
