"""What launchers share: how a tensor is described to a kernel, and how many programs cover it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Settings = Mapping[str, int]

# Triton drops device-side asserts unless it is debugging, and then also adds overflow checks.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}

_LARGE = 4096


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


class Pointer(NamedTuple):
    """A tensor that a kernel takes as a bare pointer, not as a `Batch`."""

    data: Tensor


class Launch(NamedTuple):
    """The grid has one axis, as the other two stop at 65,535."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    settings: dict[str, object]


def launch(kernel: Any, programs: int, *args: object, **settings: object) -> Launch:
    """Describe a launch. Each tensor among `args` reaches the kernel as a `Batch`."""
    described = (batch(x) if isinstance(x, Tensor) else x.data if isinstance(x, Pointer) else x for x in args)
    return Launch(kernel, programs, tuple(described), settings)


def blocks(size: int, block: int) -> int:
    """How many blocks cover a size."""
    return -(-size // block)


def block_for(size: int, low: int, high: int) -> int:
    """The smallest power of two that covers a size, kept within [low, high]."""
    return min(max(1 << (size - 1).bit_length(), low), high)


def row_programs(tensor: Tensor, tile: Settings) -> int:
    """How many programs share out the rows of [E, rows, ...], for `tiles.locate_rows`."""
    return len(tensor) * blocks(tensor.shape[1], tile["ROWS"])


def tile_programs(out: Tensor | None, tile: Settings) -> int:
    """How many tiles cover [E, rows, columns], for `tiles.locate_tile`."""
    return 0 if out is None else row_programs(out, tile) * max(blocks(out.shape[2], tile["COLUMNS"]), 1)


def is_large(pieces: int) -> bool:
    """Whether this many pieces of work fill a GPU. Below that, latency matters more than throughput."""
    return pieces >= _LARGE


def aligned_rows(like: Tensor) -> Tensor:
    """A scratch buffer like [E, rows, columns], with rows a multiple of 16 apart, as vector loads need."""
    episodes, rows, columns = like.shape
    return like.new_empty(episodes, rows, 16 * blocks(columns, 16))[..., :columns]
