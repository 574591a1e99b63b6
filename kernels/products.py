"""The two matrix products that the kernels are built from, both with float32 accuracy.

Each has a form for ordinary cores, which suits few classes, and one for tensor cores, whose tiles are at
least 16 on every side. The tile's size picks the form, and the rules at the end of this file pick the tile.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import torch
import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import Settings, block_for, is_large
from hypermix_fast.kernels.tiles import load, locate_tile, read, span, store

LANES = tl.constexpr(32)  # the threads of a warp
TENSOR_CORE_SIDE = tl.constexpr(16)

if triton.knobs.runtime.interpret:
    # Triton 3.6's interpreter needs a Python int to bound a `for`, and its bfloat16 arithmetic is wrong.

    def _steps(size, block):
        return -(-size.handle.data.item() // int(block))

    def _half_dot(left, right, sums):
        return tl.dot(left.to(tl.float32), right.to(tl.float32), sums)

else:
    _steps, _half_dot = tl.cdiv, tl.dot


@triton.jit
def _bfloat16_parts(x):
    """Three bfloat16 tiles that add up to a float32 one, the smallest first."""
    x = x.to(tl.float32)
    high = x.to(tl.bfloat16)
    x -= high.to(tl.float32)
    middle = x.to(tl.bfloat16)
    return (x - middle.to(tl.float32)).to(tl.bfloat16), middle, high


@triton.jit
def _add_dot(sums, left, right):
    """sums + left @ right on tensor cores. No operand is rounded: a float32 one is split into parts."""
    if left.dtype == right.dtype and left.dtype != tl.float32:
        sums = _half_dot(left, right, sums)
    elif left.dtype == tl.bfloat16 or right.dtype == tl.bfloat16:
        # Half the work of tf32x3, and the bfloat16 tile need not pass through registers.
        product = tl.zeros_like(sums)
        if right.dtype == tl.bfloat16:
            parts = _bfloat16_parts(left)
            for part in tl.static_range(3):
                product = _half_dot(parts[part], right, product)
        else:
            parts = _bfloat16_parts(right)
            for part in tl.static_range(3):
                product = _half_dot(left, parts[part], product)
        sums += product
    else:
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="tf32x3")
    return sums


@triton.jit
def lane_span(block, COLUMNS: tl.constexpr):
    """`span`, folded to [COLUMNS / 32, 1, 32] for `add_products`."""
    folds = span(block, COLUMNS // LANES)
    return folds[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]


@triton.jit
def no_products(ROWS: tl.constexpr, WAYS: tl.constexpr):
    return tl.zeros((WAYS, ROWS, LANES), tl.float32)


@triton.jit
def add_products(partial, rows, classes):
    """partial [WAYS, ROWS, 32] plus the products of rows [folds, ROWS, 32] and classes [folds, WAYS, 32].

    Each thread of a warp keeps its own sums, and they meet only once, in `total_products`.
    """
    return partial + tl.sum(rows[:, None, :, :] * classes[:, :, None, :], 0)


@triton.jit
def total_products(partial):
    """[ROWS, WAYS]"""
    return tl.trans(tl.sum(partial, 2))


@triton.jit
def inner_products(left, right, episode, rows, classes, COLUMNS: tl.constexpr):
    """[rows, classes]: the inner products of rows of `left` with rows of `right`."""
    if classes.shape[0] >= TENSOR_CORE_SIDE:
        products = tl.zeros((rows.shape[0], classes.shape[0]), tl.float32)
        for step in range(_steps(left.columns, COLUMNS)):  # Triton prefetches in a `for`, but not a `while`
            columns = span(step, COLUMNS)
            left_tile = read(left, episode, rows[:, None], columns[None, :])
            products = _add_dot(products, left_tile, read(right, episode, classes[None, :], columns[:, None]))
    else:
        partial = no_products(rows.shape[0], classes.shape[0])
        step = 0
        while step * COLUMNS < left.columns:
            columns = lane_span(step, COLUMNS)
            left_tile = load(left, episode, rows[None, :, None], columns)
            partial = add_products(partial, left_tile, load(right, episode, classes[None, :, None], columns))
            step += 1
        products = total_products(partial)
    return products


@triton.jit
def _shares(shares, scales, episode, terms, outs):
    tile = read(shares, episode, terms, outs)
    if scales is not None:
        tile = tile.to(tl.float32) * load(scales, episode, terms, 0)
    return tile


@triton.jit
def weighted_sums(shares, scales, rows, episode, outs, columns, TERMS: tl.constexpr):
    """Weighted sums [outs, columns] of all of an episode's `rows` [K, C], and each one's total weight [outs].

    Row k has weight `shares[k, out]` in a sum, times `scales[k]` unless that is None.
    """
    sums = tl.zeros((outs.shape[0], columns.shape[0]), tl.float32)
    if TERMS >= TENSOR_CORE_SIDE:
        weights = tl.zeros((outs.shape[0], TERMS), tl.float32)
        for step in range(_steps(rows.rows, TERMS)):
            terms = span(step, TERMS)
            tile = _shares(shares, scales, episode, terms[None, :], outs[:, None])
            sums = _add_dot(sums, tile, read(rows, episode, terms[:, None], columns[None, :]))
            weights += tile.to(tl.float32)
        totals = tl.sum(weights, 1)
    else:
        weights = tl.zeros((TERMS, outs.shape[0]), tl.float32)
        step = 0
        while step * TERMS < rows.rows:
            terms = span(step, TERMS)[:, None]
            values = load(rows, episode, terms, columns[None, :])
            tile = _shares(shares, scales, episode, terms, outs[None, :]).to(tl.float32)
            # Threads lie along the columns, so each sums its own registers. Summed over axis 1, Triton would
            # turn this into a dot that rounds to TF32.
            sums += tl.sum(tile[:, :, None] * values[:, None, :], 0)
            weights += tile
            step += 1
        totals = tl.sum(weights, 0)
    return sums, totals


@triton.jit
def weighted_tile(
    program,
    shares,
    scales,
    rows,
    factors,
    out,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Store one tile of `weighted_sums` in `out`, with each row scaled by `factors` if given."""
    episode, outs, columns = locate_tile(program, out, ROWS, COLUMNS)
    sums, _ = weighted_sums(shares, scales, rows, episode, outs, columns, TERMS)
    if factors is not None:
        sums *= load(factors, episode, outs[:, None], 0)
    store(out, episode, outs[:, None], columns[None, :], sums)


@triton.jit
def without_padding(sums, shares, scales, rows, episode, outs, columns):
    """Correct `weighted_sums` for rows of weight 0 that hold NaN or infinity, since 0 * NaN is NaN.

    That is rare, so a tile that is not finite is summed again, slowly, and the usual loop needs no mask.
    """
    if tl.sum(tl.sum(sums * 0, 0), 0) != 0:
        sums = tl.zeros_like(sums)
        term = 0
        while term < rows.rows:
            share = _shares(shares, scales, episode, term, outs[:, None]).to(tl.float32)
            sums += tl.where(share == 0, 0.0, share * load(rows, episode, term, columns[None, :]))
            term += 1
    return sums


# One warp, with 32 or 64 partial sums in each thread's registers.
PRODUCT_TILE = {"ROWS": 4, "WAYS": 8, "COLUMNS": 128, "num_warps": 1}
SUM_TILE = {"ROWS": 8, "TERMS": 8, "COLUMNS": 128, "num_warps": 1}
TENSOR_SUM_TILE = {"ROWS": 64, "TERMS": 32, "COLUMNS": 64, "num_warps": 4}
FEW_WAYS = 24  # three tiles of 8


def product_tile(
    queries: Tensor, left: Tensor, right: Tensor, max_rows: int = 128, max_ways: int = 128
) -> Settings:
    """For `inner_products` of rows of `left`, one for each of queries [E, Q], with right [E, N, D].

    The sizes were timed on an H100. A kernel that does more with the products lowers the limits, so that it
    does not spill registers.
    """
    (episodes, rows), ways = queries.shape, right.shape[1]
    half = left.dtype == right.dtype != torch.float32
    if ways <= FEW_WAYS and not (is_large(episodes * rows) and (half or ways > PRODUCT_TILE["WAYS"])):
        return PRODUCT_TILE
    width = block_for(ways, TENSOR_CORE_SIDE.value, max_ways)
    if half or width == 16:
        height, depth = block_for(rows, 32, 64), 64
    else:
        height, depth = block_for(rows, 32, max_rows), 32
    return {"ROWS": height, "WAYS": width, "COLUMNS": depth, "num_warps": 8 if height * width > 8192 else 4}


def sum_tile(ways: int, dtype: torch.dtype) -> Settings:
    """For `weighted_sums` in an episode with this many classes."""
    return TENSOR_SUM_TILE if ways > (16 if dtype.itemsize < 4 else FEW_WAYS) else SUM_TILE
