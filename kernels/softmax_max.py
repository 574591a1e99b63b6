"""The top softmax probability and its class.

Forward reads the logits once and writes 12 bytes a row. A program takes as many rows as fill a tile,
and walks along rows that are longer than one. Backward recomputes the summary, so nothing is saved.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import block_for, blocks, flat_axes, launch
from hypermix_fast.kernels.logits import absorb, empty_summary, score_of, slopes_of
from hypermix_fast.kernels.tiles import flat_offsets, span

PER_WARP = 256  # logits; up to this many ways, a row never leaves its warp
MAX_WARPS = 4


@triton.jit
def _load_logits(starts, inside, classes, ways, class_stride):
    pointers = starts[:, None] + classes.to(tl.int64)[None, :] * class_stride
    return tl.load(pointers, inside[:, None] & (classes < ways)[None, :], other=0).to(tl.float32)


@triton.jit
def _summarize(starts, inside, ways, class_stride, WAYS: tl.constexpr):
    summary = empty_summary(starts.shape[0])
    step = 0
    while step * WAYS < ways:
        classes = span(step, WAYS)
        summary = absorb(summary, _load_logits(starts, inside, classes, ways, class_stride), classes, ways)
        step += 1
    return summary


@triton.jit(do_not_specialize=["count"])
def softmax_max_forward(
    logits, axes, class_stride, ways, count, top, prediction, ROWS: tl.constexpr, WAYS: tl.constexpr
):
    rows = span(tl.program_id(0).to(tl.int64), ROWS)
    inside = rows < count
    summary = _summarize(logits + flat_offsets(rows, axes), inside, ways, class_stride, WAYS)
    tl.store(top + rows, score_of(summary, "msp"), inside)
    tl.store(prediction + rows, summary[1], inside)


@triton.jit(do_not_specialize=["count"])
def softmax_max_backward(
    logits, axes, class_stride, ways, count, grad, grad_axes, out, ROWS: tl.constexpr, WAYS: tl.constexpr
):
    rows = span(tl.program_id(0).to(tl.int64), ROWS)
    inside = rows < count
    starts = logits + flat_offsets(rows, axes)
    scale = tl.load(grad + flat_offsets(rows, grad_axes), inside, other=0).to(tl.float32)
    summary = _summarize(starts, inside, ways, class_stride, WAYS)
    step = 0
    while step * WAYS < ways:
        classes = span(step, WAYS)
        tile = _load_logits(starts, inside, classes, ways, class_stride)
        slopes = slopes_of(summary, tile, classes, ways, "msp")
        mask = inside[:, None] & (classes < ways)[None, :]
        tl.store(out + rows[:, None] * ways + classes[None, :], scale[:, None] * slopes, mask)
        step += 1


def forward(logits: Tensor, top: Tensor, prediction: Tensor) -> None:
    _over_rows(softmax_max_forward, logits, top, prediction)


def backward(logits: Tensor, grad: Tensor, grad_logits: Tensor) -> None:
    _over_rows(softmax_max_backward, logits, grad, flat_axes(grad.shape, grad.stride()), grad_logits)


def _over_rows(kernel: object, logits: Tensor, *args: object) -> None:
    ways = logits.shape[-1]
    count = logits.numel() // ways
    block = block_for(ways, 8, PER_WARP * MAX_WARPS)
    rows = blocks(PER_WARP, block)
    tile = {"ROWS": rows, "WAYS": block, "num_warps": blocks(block, PER_WARP)}
    described = logits, flat_axes(logits.shape[:-1], logits.stride()[:-1]), logits.stride(-1), ways, count
    launch(kernel, logits.device, blocks(count, rows), *described, *args, **tile)
