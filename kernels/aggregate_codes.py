"""Eq. 7: each class's codes averaged by soft labels.

Forward reads S * C codes and writes N * C an episode. A program is one warp that owns 8 classes by
128 columns and walks down the support set, so up to 8 ways the codes are read exactly once.
Each gradient is written by one program, without atomics.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import (
    COMBINE_TILE,
    PRODUCT_TILE,
    batch,
    blocks,
    combine_programs,
    launch,
    optional_batch,
)
from hypermix_fast.kernels.tiles import combine, inner_products, load, locate_rows, locate_tile, span, store


@triton.jit
def _divisor(totals):
    """Dividing by infinity gives a class with no weight zeros, forward and backward."""
    return tl.where(totals <= 0, float("inf"), totals)


@triton.jit
def aggregate_codes_forward(
    codes, labels, out, totals, ROWS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr
):
    episode, classes, columns = locate_tile(tl.program_id(0), out, ROWS, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    weights = tl.zeros((TERMS, ROWS), tl.float32)
    step = 0
    while step * TERMS < codes.rows:
        samples = span(step, TERMS)[:, None]
        rows = load(codes, episode, samples, columns[None, :])
        shares = load(labels, episode, samples, classes[None, :])
        sums += combine(shares, rows)
        weights += shares
        step += 1
    divisor = _divisor(tl.sum(weights, 0))
    store(out, episode, classes[:, None], columns[None, :], sums / divisor[:, None])
    if totals is not None:  # noqa: SIM102 - decided when compiling; the next is not
        if tl.program_id(0) % tl.cdiv(out.columns, COLUMNS) == 0:
            store(totals, episode, classes, 0, divisor)


@triton.jit
def aggregate_codes_grad_codes(
    grad, labels, totals, out, ROWS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr
):
    episode, samples, columns = locate_tile(tl.program_id(0), out, ROWS, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0
    while step * TERMS < grad.rows:
        classes = span(step, TERMS)[:, None]
        rows = load(grad, episode, classes, columns[None, :])
        divisor = _divisor(load(totals, episode, classes, 0))
        sums += combine(load(labels, episode, samples[None, :], classes) / divisor, rows)
        step += 1
    store(out, episode, samples[:, None], columns[None, :], sums)


@triton.jit
def aggregate_codes_grad_labels(
    grad, codes, labels, totals, out, ROWS: tl.constexpr, WAYS: tl.constexpr, COLUMNS: tl.constexpr
):
    """grad[n] . (codes[s] - mean[n]) / total[n]. The means are rebuilt: stored ones may be rounded."""
    episode, classes = locate_rows(grad.rows, WAYS)
    divisor = _divisor(load(totals, episode, classes, 0))[None, :]
    weighted = tl.zeros((ROWS, WAYS), tl.float32)
    step = 0
    while step * ROWS < codes.rows:
        samples = span(step, ROWS)
        products = inner_products(codes, grad, episode, samples, classes, COLUMNS)
        weighted += products * load(labels, episode, samples[:, None], classes[None, :])
        step += 1
    mean = tl.sum(weighted, 0)[None, :] / divisor
    step = 0
    while step * ROWS < codes.rows:
        samples = span(step, ROWS)
        products = inner_products(codes, grad, episode, samples, classes, COLUMNS)
        store(out, episode, samples[:, None], classes[None, :], (products - mean) / divisor)
        step += 1


def forward(codes: Tensor, labels: Tensor, out: Tensor, totals: Tensor | None) -> None:
    """`totals` [E, N], if given, gets each class's weight for the backward pass."""
    tensors = map(optional_batch, (codes, labels, out, totals))
    launch(aggregate_codes_forward, out.device, combine_programs(out), *tensors, **COMBINE_TILE)


def grad_codes(grad: Tensor, labels: Tensor, totals: Tensor, out: Tensor) -> None:
    tensors = map(batch, (grad, labels, totals, out))
    launch(aggregate_codes_grad_codes, out.device, combine_programs(out), *tensors, **COMBINE_TILE)


def grad_labels(grad: Tensor, codes: Tensor, labels: Tensor, totals: Tensor, out: Tensor) -> None:
    if not grad.numel():  # with no columns the forward kernel never ran, and left no totals
        out.zero_()
        return
    programs = len(out) * blocks(out.shape[2], PRODUCT_TILE["WAYS"])
    tensors = map(batch, (grad, codes, labels, totals, out))
    launch(aggregate_codes_grad_labels, out.device, programs, *tensors, **PRODUCT_TILE)
