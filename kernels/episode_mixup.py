"""Mixup of samples and labels in one launch.

Forward reads two rows and writes one for each mix. A program takes 1,024 elements of one mix, and the
first program of a mix also takes its label. Backward turns the scatter around: a program owns part of
one source row and looks up the mixes that used it, in order, so no atomics are needed.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import WITH_ASSERTS, Axes, batch, blocks, flat_axes, launch
from hypermix_fast.kernels.tiles import check_index, flat_offsets, load, read, span, store

COLUMNS = 1024
LABELS = 128
MIXES = 32  # one warp's width, so that searching them needs no shared memory


class Rows(NamedTuple):
    """A tensor [E, rows, ...] with any strides, whose rows are walked as `width` flat elements."""

    data: Tensor
    rows: int
    width: int
    episode_stride: int
    row_stride: int
    axes: Axes


def _rows(tensor: Tensor) -> Rows:
    axes = flat_axes(tensor, 2, tensor.ndim)
    return Rows(
        tensor, tensor.shape[1], math.prod(tensor.shape[2:]), tensor.stride(0), tensor.stride(1), axes
    )


@triton.jit
def _address(source, episode, row, columns):
    start = episode.to(tl.int64) * source.episode_stride + row.to(tl.int64) * source.row_stride
    inside = (row >= 0) & (row < source.rows) & (columns < source.width)
    return source.data + start + flat_offsets(columns, source.axes), inside


@triton.jit
def _load_row(source, episode, row, columns):
    pointers, inside = _address(source, episode, row, columns)
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def _store_row(out, episode, row, columns, values):
    pointers, inside = _address(out, episode, row, columns)
    tl.store(pointers, values, inside)


@triton.jit
def _locate(rows, row_programs):
    """(episode, row, block of columns) of this program."""
    row = tl.program_id(0) // row_programs
    return row // rows, row % rows, tl.program_id(0) % row_programs


@triton.jit
def _mix(source, out, episode, mix, one, other, share, columns):
    ones, others = _load_row(source, episode, one, columns), _load_row(source, episode, other, columns)
    _store_row(out, episode, mix, columns, share * ones + (1 - share) * others)


@triton.jit
def episode_mixup_forward(
    x, y, first, second, lam, x_out, y_out, row_programs, COLUMNS: tl.constexpr, LABELS: tl.constexpr
):
    episode, mix, block = _locate(lam.rows, row_programs)
    one, other = read(first, episode, mix, 0), read(second, episode, mix, 0)
    share = load(lam, episode, mix, 0)
    check_index(one, x.rows)
    check_index(other, x.rows)
    _mix(x, x_out, episode, mix, one, other, share, span(block, COLUMNS))
    if block == 0:
        step = 0
        while step * LABELS < y.width:
            _mix(y, y_out, episode, mix, one, other, share, span(step, LABELS))
            step += 1


@triton.jit
def episode_mixup_grad_rows(grad, first, second, lam, out, COLUMNS: tl.constexpr, MIXES: tl.constexpr):
    episode, row, block = _locate(out.rows, tl.cdiv(out.width, COLUMNS))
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
            sums += _load_row(grad, episode, mix, columns) * tl.sum(tl.where(mixes == mix, shares, 0.0), 0)
            mix = tl.min(tl.where(users > mix, users, lam.rows), 0)
        step += 1
    _store_row(out, episode, row, columns, sums)


@triton.jit
def _slope(source, grad, episode, mix, one, other, COLUMNS: tl.constexpr):
    """grad[mix] . (source[one] - source[other])"""
    sums = tl.zeros((COLUMNS,), tl.float32)
    step = 0
    while step * COLUMNS < source.width:
        columns = span(step, COLUMNS)
        gap = _load_row(source, episode, one, columns) - _load_row(source, episode, other, columns)
        sums += gap * _load_row(grad, episode, mix, columns)
        step += 1
    return tl.sum(sums, 0)


@triton.jit
def episode_mixup_grad_lam(
    x, y, first, second, grad_x, grad_y, out, COLUMNS: tl.constexpr, LABELS: tl.constexpr
):
    episode, mix, _ = _locate(out.rows, 1)
    one, other = read(first, episode, mix, 0), read(second, episode, mix, 0)
    total = _slope(x, grad_x, episode, mix, one, other, COLUMNS)
    store(out, episode, mix, 0, total + _slope(y, grad_y, episode, mix, one, other, LABELS))


def forward(
    x: Tensor, y: Tensor, first: Tensor, second: Tensor, lam: Tensor, x_out: Tensor, y_out: Tensor
) -> None:
    source = _rows(x)
    row_programs = max(blocks(source.width, COLUMNS), 1)
    tensors = source, _rows(y), batch(first), batch(second), batch(lam), _rows(x_out), _rows(y_out)
    settings = {"COLUMNS": COLUMNS, "LABELS": LABELS, "num_warps": 4, **WITH_ASSERTS}
    launch(episode_mixup_forward, x.device, lam.numel() * row_programs, *tensors, row_programs, **settings)


def grad_rows(grad: Tensor, first: Tensor, second: Tensor, lam: Tensor, out: Tensor) -> None:
    """The gradient of x, or of y."""
    target = _rows(out)
    programs = len(out) * target.rows * blocks(target.width, COLUMNS)
    tensors = _rows(grad), batch(first), batch(second), batch(lam), target
    launch(episode_mixup_grad_rows, out.device, programs, *tensors, COLUMNS=COLUMNS, MIXES=MIXES, num_warps=4)


def grad_lam(
    x: Tensor, y: Tensor, first: Tensor, second: Tensor, grad_x: Tensor, grad_y: Tensor, out: Tensor
) -> None:
    tensors = _rows(x), _rows(y), batch(first), batch(second), _rows(grad_x), _rows(grad_y), batch(out)
    launch(
        episode_mixup_grad_lam, out.device, out.numel(), *tensors, COLUMNS=COLUMNS, LABELS=LABELS, num_warps=4
    )
