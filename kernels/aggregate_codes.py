"""Eq. 7: each class's codes averaged by soft labels.

Forward reads S * C codes and writes N * C an episode. A program owns a tile of classes and columns, and walks
down the support set. With up to 8 ways it is one warp, and the codes are read exactly once.
Each gradient is written by one program, without atomics.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import Launch, Settings, is_large, launch, row_programs, tile_programs
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.products import (
    SUM_TILE,
    inner_products,
    sum_tile,
    weighted_sums,
    weighted_tile,
    without_padding,
)
from hypermix_fast.kernels.tiles import is_first_column, load, locate_rows, locate_tile, span, store

# Fewer rows in flight need fewer registers, which pays once there are enough programs to fill the GPU.
LARGE_TILE = SUM_TILE | {"TERMS": 4}
_LABEL_ROWS = tl.constexpr(8)  # labels seldom need a gradient, so theirs has one tile size


@triton.jit
def aggregate_codes_forward(
    codes,
    labels,
    out,
    scales,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`scales` gets 1 / each class's weight, or 0 for a class with none. For SUMMED, see `finish`."""
    program = tl.program_id(0)
    episode, classes, columns = locate_tile(program, out, ROWS, COLUMNS)
    if SUMMED:
        sums, totals = (
            load(out, episode, classes[:, None], columns[None, :]),
            load(scales, episode, classes, 0),
        )
    else:
        sums, totals = weighted_sums(labels, None, codes, episode, classes, columns, TERMS)
    sums = without_padding(sums, labels, None, codes, episode, classes, columns)
    divisor = tl.where(totals <= 0, float("inf"), totals)
    store(out, episode, classes[:, None], columns[None, :], sums / divisor[:, None])
    if scales is not None and not SUMMED:  # noqa: SIM102 - decided when compiling; the next is not
        if is_first_column(program, out, COLUMNS):
            store(scales, episode, classes, 0, 1 / divisor)


@triton.jit
def _grad_labels(program, grad, codes, labels, scales, out, ROWS: tl.constexpr):
    """grad[n] . (codes[s] - mean[n]) / total[n]. The means are rebuilt: stored ones may be rounded."""
    episode, classes = locate_rows(program, grad.rows, ROWS)
    scale = load(scales, episode, classes, 0)[None, :]
    weighted = tl.zeros((ROWS, ROWS), tl.float32)
    step = 0
    while step * ROWS < codes.rows:
        samples = span(step, ROWS)
        products = inner_products(codes, grad, episode, samples, classes, 128)
        shares = load(labels, episode, samples[:, None], classes[None, :])
        weighted += tl.where(shares == 0, 0.0, products * shares)
        step += 1
    mean = tl.sum(weighted, 0)[None, :] * scale
    step = 0
    while step * ROWS < codes.rows:
        samples = span(step, ROWS)
        products = inner_products(codes, grad, episode, samples, classes, 128)
        unused = load(labels, episode, samples[:, None], classes[None, :]) == 0
        products = tl.where(unused & (products * 0 != 0), 0.0, products)  # padding may hold NaN
        store(out, episode, samples[:, None], classes[None, :], (products - mean) * scale)
        step += 1


@triton.jit(do_not_specialize=["label_programs"])
def aggregate_codes_backward(
    grad,
    codes,
    labels,
    labels_by_class,
    scales,
    grad_codes,
    grad_labels,
    label_programs,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    if program < label_programs:  # these take longest, so they start first
        if grad_labels is not None:
            _grad_labels(program, grad, codes, labels, scales, grad_labels, _LABEL_ROWS)
    elif grad_codes is not None:
        program -= label_programs
        weighted_tile(program, labels_by_class, scales, grad, None, grad_codes, ROWS, TERMS, COLUMNS)


def averaging(codes: Tensor, labels: Tensor, out: Tensor, scales: Tensor | None) -> Launch:
    tile = _tile(codes, out)
    return launch(
        aggregate_codes_forward, tile_programs(out, tile), codes, labels, out, scales, SUMMED=False, **tile
    )


def spreading(
    grad: Tensor,
    codes: Tensor,
    labels: Tensor,
    scales: Tensor,
    grad_codes: Tensor | None,
    grad_labels: Tensor | None,
) -> Launch:
    """The backward pass of `averaging`."""
    tile = _tile(codes, grad)
    label_programs = 0 if grad_labels is None else row_programs(grad, {"ROWS": _LABEL_ROWS.value})
    args = grad, codes, labels, labels.mT, scales, grad_codes, grad_labels, label_programs
    return launch(aggregate_codes_backward, label_programs + tile_programs(grad_codes, tile), *args, **tile)


def _tile(codes: Tensor, means: Tensor) -> Settings:
    tile = sum_tile(means.shape[1], codes.dtype)
    return LARGE_TILE if tile is SUM_TILE and is_large(tile_programs(means, tile)) else tile


@planned
def forward(codes: Tensor, labels: Tensor, out: Tensor, scales: Tensor | None) -> Iterator[Launch]:
    yield averaging(codes, labels, out, scales)


@planned
def finish(codes: Tensor, labels: Tensor, out: Tensor, totals: Tensor) -> Iterator[Launch]:
    """Turn the weighted sums in `out`, from torch's matrix product, into means that ignore padding."""
    programs = tile_programs(out, SUM_TILE)
    yield launch(aggregate_codes_forward, programs, codes, labels, out, totals, SUMMED=True, **SUM_TILE)


@planned
def backward(
    grad: Tensor,
    codes: Tensor,
    labels: Tensor,
    scales: Tensor,
    grad_codes: Tensor | None,
    grad_labels: Tensor | None,
) -> Iterator[Launch]:
    yield spreading(grad, codes, labels, scales, grad_codes, grad_labels)
