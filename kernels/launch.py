"""What launchers share: how a tensor is described to a kernel, and the one place that starts kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Triton drops device-side asserts unless it is debugging, and then also adds overflow checks.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}

# For `tiles.combine`: one warp, four columns a thread, 32 sums in its registers.
COMBINE_TILE = {"ROWS": 8, "TERMS": 8, "COLUMNS": 128, "num_warps": 1}
# For `tiles.add_products`: one warp, 64 partial sums a thread.
PRODUCT_TILE = {"ROWS": 8, "WAYS": 8, "COLUMNS": 128, "num_warps": 1}


class Axes(NamedTuple):
    """Axes that a kernel walks with one flat index, innermost first."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def flat_axes(shape: Sequence[int], steps: Sequence[int]) -> Axes:
    """Describe axes by their sizes and strides, merged where they can be: contiguous ones become one."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(shape[::-1], steps[::-1], strict=True):
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(stride)
    # The outermost size is never read. As a constant 1 it causes no recompile.
    return Axes((*sizes[:-1], 1), tuple(strides) or (1,))


class Batch(NamedTuple):
    """A tensor [E, rows, columns] with any strides. E is left out, so that it never causes a recompile."""

    data: Tensor
    rows: int
    columns: int
    episode_stride: int
    row_stride: int
    column_axes: Axes


def batch(tensor: Tensor) -> Batch:
    """Describe [E, rows, ...]. All axes after the rows, or none, count as its columns."""
    shape, strides = tensor.shape, tensor.stride()
    axes = flat_axes(shape[2:], strides[2:])
    return Batch(tensor, shape[1], math.prod(shape[2:]), strides[0], strides[1], axes)


def optional_batch(tensor: Tensor | None) -> Batch | None:
    return None if tensor is None else batch(tensor)


def blocks(size: int, block: int) -> int:
    """How many blocks cover a size."""
    return -(-size // block)


def block_for(size: int, low: int, high: int) -> int:
    """The smallest power of two that covers a size, kept within [low, high]."""
    return min(max(1 << (size - 1).bit_length(), low), high)


def combine_programs(out: Tensor) -> int:
    """How many of `COMBINE_TILE` cover [E, rows, columns]."""
    episodes, rows, columns = out.shape
    return episodes * blocks(rows, COMBINE_TILE["ROWS"]) * blocks(columns, COMBINE_TILE["COLUMNS"])


def launch(kernel: Any, device: torch.device, programs: int, *args: object, **settings: object) -> None:
    """Run a kernel on the tensors' device. The grid has one axis, as the other two stop at 65,535."""
    if programs:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[(programs,)](*args, **settings)
