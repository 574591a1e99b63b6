"""The formulas compute in float32 or wider, as the kernels do, whatever autocast says."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def widen(tensor: Tensor) -> Tensor:
    """Half precision as float32; anything wider as it is."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the microsecond that it takes to do nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def in_full_precision(formula: Callable[[Tensor, Tensor], Result], left: Tensor, right: Tensor) -> Result:
    """Apply a formula that holds a matrix product to two tensors of one wide dtype, with autocast off."""
    if left.dtype is not torch.float32 or right.dtype is not torch.float32:
        dtype = torch.float64 if torch.float64 in (left.dtype, right.dtype) else torch.float32
        left, right = left.to(dtype), right.to(dtype)
    if not torch._C._is_any_autocast_enabled():
        return formula(left, right)
    with torch.autocast(left.device.type, enabled=False):
        return formula(left, right)
