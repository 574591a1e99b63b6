"""Argument checks that all ops share. None of them waits for a GPU."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops.derivatives import transformed

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int64, torch.int32)

Answer = TypeVar("Answer")


class Description(NamedTuple):
    """All that the checks and the choice of back end know about a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def signature(**specs: str) -> Callable[..., None]:
    """Build a check of shapes, dtypes and devices, to be called with the tensors in this order.

    A spec names the axes, as in "E S C"; axes of one name must agree. "D+1" is one longer than D,
    "N>0" may not be empty, "3" is that size, and "..." is any number of axes. Tensors are floating
    point, unless the spec ends in ": index" or ": uint8".
    """
    return partial(after_checks(specs, lambda *_: None), None)


def after_checks(specs: dict[str, str], decide: Callable[..., Answer]) -> Callable[..., Answer]:
    """Build `call(option, *tensors)`: the check of `signature`, and then `decide(option, *descriptions)`."""

    def check_and_decide(option: object, *fields: tuple[Any, ...]) -> Answer:
        descriptions = [Description(*each) for each in fields]
        _check(specs, descriptions)
        return decide(option, *descriptions)

    def call(option: object, *tensors: Tensor) -> Answer:
        try:
            fields = [(tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad) for tensor in tensors]
        except AttributeError:
            kinds = ", ".join(type(tensor).__name__ for tensor in tensors)
            raise InputError(f"{', '.join(specs)} must be torch tensors, not {kinds}") from None
        if torch.compiler.is_compiling():
            return check_and_decide(option, *fields)
        answer: Answer = _remembered(check_and_decide, option, *fields)
        return answer

    return call


@lru_cache(maxsize=1024)
def _remembered(function: Callable[..., Any], *args: object) -> Any:
    """At few-shot sizes a full check costs as much as the op."""
    return function(*args)


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor's values can be read for free: not on a GPU, while tracing, or under `vmap`."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or transformed() or torch._C._is_tracing())


def known_positive(tensor: Tensor) -> bool:
    """Whether all values are above zero. Where they cannot be read for free, the answer is no."""
    return has_values(tensor) and tensor.numel() > 0 and tensor.min().item() > 0


def check_indices(name: str, indices: Tensor, size: int) -> None:
    """Refuse CPU indices outside [0, size). On a GPU, and in compiled code, the op itself asserts."""
    if has_values(indices) and indices.numel():
        low, high = map(Tensor.item, indices.aminmax())
        if low < 0 or high >= size:
            raise InputError(f"{name} holds index {low if low < 0 else high}, but there are {size} rows")


def _check(specs: dict[str, str], descriptions: list[Description]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    first_name, first_device = next(iter(specs)), descriptions[0].device
    for (name, spec), (shape, dtype, device, _) in zip(specs.items(), descriptions, strict=True):
        axes, _, kind = spec.partition(": ")
        dtypes = {"": FLOATS, "index": INDICES, "uint8": (torch.uint8,)}[kind]
        if dtype not in dtypes:
            raise InputError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {dtype!r}")
        if device != first_device:
            raise InputError(f"{name} is on {device}, but {first_name} is on {first_device}")
        problem = _shape_problem(name, axes.split(), shape, sizes)
        if problem:
            expected = ", ".join(axes.replace(">0", "").split())
            raise InputError(f"{name} must have shape [{expected}]{problem}, not {list(shape)}")


def _shape_problem(name: str, axes: list[str], shape: torch.Size, sizes: dict[str, tuple[int, str]]) -> str:
    """Say what is wrong with a shape, if anything, and record its named sizes."""
    own = list(shape)
    if "..." in axes and len(own) >= len(axes) - 1:
        start = axes.index("...")
        own = own[:start] + own[start + len(own) - len(axes) + 1 :]
        axes = axes[:start] + axes[start + 1 :]
    if len(own) != len(axes):
        return " with no other axes" if len(own) > len(axes) else " with all of those axes"
    for axis, size in zip(axes, own, strict=True):
        if axis.isdigit():
            if size != int(axis):
                return " exactly"
            continue
        if not axis.isalpha() and size == 0:
            return f" with {axis.removesuffix('>0')} at least 1"
        key, value = axis.removesuffix(">0").removesuffix("+1"), size - 1 if "+1" in axis else size
        known, source = sizes.setdefault(key, (value, name))
        if value != known:
            return f" with {key} = {known} as in {source}"
    return ""
