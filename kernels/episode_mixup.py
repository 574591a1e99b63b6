"""Mixup of samples and labels in one launch.

Forward reads two rows and writes one for each mix. A program takes 1,024 elements of one mix, and the
first program of a mix also takes its label. Backward gathers instead of scattering: a program owns part of
one source row and looks up the mixes that used it, in order, so no atomics are needed.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import WITH_ASSERTS, Launch, batch, blocks, is_large, launch
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.tiles import check_index, load, read, safe_index, span, store

COLUMNS = 1024
TILE = {"COLUMNS": COLUMNS, "LABELS": 128, "num_warps": 4}
LARGE_TILE = TILE | {"num_warps": 1}
MIXES = 32  # one warp's width, so that searching them needs no shared memory


@triton.jit
def _locate(rows, row_programs):
    """(episode, row, block of columns) of this program."""
    row = tl.program_id(0) // row_programs
    return row // rows, row % rows, tl.program_id(0) % row_programs


@triton.jit
def _pair(first, second, episode, mix, pool):
    one, other = read(first, episode, mix, 0), read(second, episode, mix, 0)
    check_index(one, pool)
    check_index(other, pool)
    return safe_index(one, pool), safe_index(other, pool)


@triton.jit
def _mix(source, out, episode, mix, one, other, share, columns):
    ones, others = load(source, episode, one, columns), load(source, episode, other, columns)
    store(out, episode, mix, columns, share * ones + (1 - share) * others)


@triton.jit
def episode_mixup_forward(
    x, y, first, second, lam, x_out, y_out, row_programs, COLUMNS: tl.constexpr, LABELS: tl.constexpr
):
    episode, mix, block = _locate(lam.rows, row_programs)
    share = load(lam, episode, mix, 0)
    one, other = _pair(first, second, episode, mix, x.rows)
    _mix(x, x_out, episode, mix, one, other, share, span(block, COLUMNS))
    if block == 0:
        step = 0
        while step * LABELS < y.columns:
            _mix(y, y_out, episode, mix, one, other, share, span(step, LABELS))
            step += 1


@triton.jit
def episode_mixup_grad_rows(grad, first, second, lam, out, COLUMNS: tl.constexpr, MIXES: tl.constexpr):
    episode, row, block = _locate(out.rows, tl.cdiv(out.columns, COLUMNS))
    columns = span(block, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    step = 0
    while step * MIXES < lam.rows:
        mixes = span(step, MIXES)
        is_first, is_second = read(first, episode, mixes, 0) == row, read(second, episode, mixes, 0) == row
        lams = load(lam, episode, mixes, 0)
        shares = tl.where(is_first, lams, 0.0) + tl.where(is_second, 1 - lams, 0.0)
        users = tl.where(is_first | is_second, mixes, lam.rows)
        mix = tl.min(users, 0)
        while mix < lam.rows:
            sums += load(grad, episode, mix, columns) * tl.sum(tl.where(mixes == mix, shares, 0.0), 0)
            mix = tl.min(tl.where(users > mix, users, lam.rows), 0)
        step += 1
    store(out, episode, row, columns, sums)


@triton.jit
def _slope(source, grad, episode, mix, one, other, COLUMNS: tl.constexpr):
    """grad[mix] . (source[one] - source[other])"""
    sums = tl.zeros((COLUMNS,), tl.float32)
    step = 0
    while step * COLUMNS < source.columns:
        columns = span(step, COLUMNS)
        gap = load(source, episode, one, columns) - load(source, episode, other, columns)
        sums += gap * load(grad, episode, mix, columns)
        step += 1
    return tl.sum(sums, 0)


@triton.jit
def episode_mixup_grad_lam(
    x, y, first, second, grad_x, grad_y, out, COLUMNS: tl.constexpr, LABELS: tl.constexpr
):
    episode, mix, _ = _locate(out.rows, 1)
    one, other = _pair(first, second, episode, mix, x.rows)
    total = _slope(x, grad_x, episode, mix, one, other, COLUMNS)
    store(out, episode, mix, 0, total + _slope(y, grad_y, episode, mix, one, other, LABELS))


@planned
def forward(
    x: Tensor, y: Tensor, first: Tensor, second: Tensor, lam: Tensor, x_out: Tensor, y_out: Tensor
) -> Iterator[Launch]:
    row_programs = max(blocks(batch(x).columns, COLUMNS), 1)
    programs = lam.numel() * row_programs
    settings = (LARGE_TILE if is_large(programs) else TILE) | WITH_ASSERTS
    yield launch(
        episode_mixup_forward, programs, x, y, first, second, lam, x_out, y_out, row_programs, **settings
    )


@planned
def grad_rows(grad: Tensor, first: Tensor, second: Tensor, lam: Tensor, out: Tensor) -> Iterator[Launch]:
    """The gradient of x, or of y."""
    programs = len(out) * out.shape[1] * blocks(batch(out).columns, COLUMNS)
    settings = {"COLUMNS": COLUMNS, "MIXES": MIXES, "num_warps": 4}
    yield launch(episode_mixup_grad_rows, programs, grad, first, second, lam, out, **settings)


@planned
def grad_lam(
    x: Tensor, y: Tensor, first: Tensor, second: Tensor, grad_x: Tensor, grad_y: Tensor, out: Tensor
) -> Iterator[Launch]:
    yield launch(episode_mixup_grad_lam, out.numel(), x, y, first, second, grad_x, grad_y, out, **TILE)
