"""The top softmax probability, or another score, and its class.

Forward reads the logits once and writes 12 bytes a row. A program takes as many rows as fill a tile,
and walks along rows that are longer than one. Backward recomputes the summary, so nothing is saved.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import Launch, Pointer, block_for, blocks, flat_axes, launch
from hypermix_fast.kernels.logits import absorb, empty_summary, score_of, slopes_of
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.tiles import flat_offsets, span

PER_WARP = 256  # logits; up to this many ways, a row never leaves its warp
MAX_WARPS = 4


@triton.jit
def _load_logits(starts, inside, classes, ways, class_stride):
    pointers = starts[:, None] + classes.to(tl.int64)[None, :] * class_stride
    return tl.load(pointers, inside[:, None] & (classes < ways)[None, :], other=0).to(tl.float32)


@triton.jit
def _two_classes(starts, inside, first, ways, class_stride):
    """[rows, 2]: classes `first` and `first + 4`."""
    step = tl.cast(class_stride, tl.int64)
    low = tl.load(starts + first * step, inside & (first < ways), other=0)
    return tl.join(low, tl.load(starts + (first + 4) * step, inside & (first + 4 < ways), other=0))


@triton.jit
def _short_rows(starts, inside, ways, class_stride):
    """[rows, 8], loaded a class at a time. Each thread then holds a whole row, and reduces it alone."""
    even = tl.join(
        _two_classes(starts, inside, 0, ways, class_stride),
        _two_classes(starts, inside, 2, ways, class_stride),
    )
    odd = tl.join(
        _two_classes(starts, inside, 1, ways, class_stride),
        _two_classes(starts, inside, 3, ways, class_stride),
    )
    return tl.reshape(tl.join(even, odd), (starts.shape[0], 8)).to(tl.float32)


@triton.jit
def _summarize(starts, inside, ways, class_stride, WAYS: tl.constexpr):
    summary = empty_summary(starts.shape[0])
    if WAYS == 8:
        summary = absorb(summary, _short_rows(starts, inside, ways, class_stride), span(0, WAYS), ways)
    else:
        step = 0
        while step * WAYS < ways:
            classes = span(step, WAYS)
            tile = _load_logits(starts, inside, classes, ways, class_stride)
            summary = absorb(summary, tile, classes, ways)
            step += 1
    return summary


@triton.jit(do_not_specialize=["count"])
def softmax_max_forward(
    logits,
    axes,
    class_stride,
    ways,
    count,
    top,
    prediction,
    SCORE: tl.constexpr,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
):
    rows = span(tl.program_id(0).to(tl.int64), ROWS)
    inside = rows < count
    summary = _summarize(logits + flat_offsets(rows, axes), inside, ways, class_stride, WAYS)
    tl.store(top + rows, score_of(summary, SCORE), inside)
    tl.store(prediction + rows, summary[1], inside)


@triton.jit(do_not_specialize=["count"])
def softmax_max_backward(
    logits,
    axes,
    class_stride,
    ways,
    count,
    grad,
    grad_axes,
    out,
    SCORE: tl.constexpr,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
):
    rows = span(tl.program_id(0).to(tl.int64), ROWS)
    inside = rows < count
    starts = logits + flat_offsets(rows, axes)
    if grad is None:
        scale = tl.full((ROWS,), 1.0, tl.float32)
    else:
        scale = tl.load(grad + flat_offsets(rows, grad_axes), inside, other=0).to(tl.float32)
    summary = _summarize(starts, inside, ways, class_stride, WAYS)
    step = 0
    while step * WAYS < ways:
        classes = span(step, WAYS)
        tile = _load_logits(starts, inside, classes, ways, class_stride)
        slopes = slopes_of(summary, tile, classes, ways, SCORE)
        mask = inside[:, None] & (classes < ways)[None, :]
        tl.store(out + rows[:, None] * ways + classes[None, :], scale[:, None] * slopes, mask)
        step += 1


def scoring(logits: Tensor, score: str, scores: Tensor, predictions: Tensor) -> Launch:
    return _over_rows(softmax_max_forward, logits, score, Pointer(scores), Pointer(predictions))


def differentiating(logits: Tensor, score: str, grad: Tensor | None, out: Tensor) -> Launch:
    """With no `grad`, `out` gets the score's slope with respect to each logit."""
    upstream = (None, None) if grad is None else (Pointer(grad), flat_axes(grad.shape, grad.stride()))
    return _over_rows(softmax_max_backward, logits, score, *upstream, Pointer(out))


def _over_rows(kernel: object, logits: Tensor, score: str, *args: object) -> Launch:
    ways = logits.shape[-1]
    count = logits.numel() // ways
    block = block_for(ways, 8, PER_WARP * MAX_WARPS)
    rows = blocks(PER_WARP, block)
    tile = {"ROWS": rows, "WAYS": block, "num_warps": blocks(block, PER_WARP)}
    described = (
        Pointer(logits),
        flat_axes(logits.shape[:-1], logits.stride()[:-1]),
        logits.stride(-1),
        ways,
        count,
    )
    return launch(kernel, blocks(count, rows), *described, *args, SCORE=score, **tile)


@planned
def forward(logits: Tensor, score: str, scores: Tensor, predictions: Tensor) -> Iterator[Launch]:
    yield scoring(logits, score, scores, predictions)


@planned
def backward(logits: Tensor, score: str, grad: Tensor, out: Tensor) -> Iterator[Launch]:
    yield differentiating(logits, score, grad, out)
