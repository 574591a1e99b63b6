"""Logits, score and prediction in one pass.

Forward reads Q * D features and N * (D+1) weights an episode, and writes 12 bytes a query. A program
owns a block of queries and takes the classes 8 at a time; the logits stay in its registers.
When a gradient is wanted it also saves the score's slope by each logit, which makes backward two
plain products in one launch, with each tile written by one program.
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
from hypermix_fast.kernels.logits import absorb, empty_summary, slopes_of, store_scores
from hypermix_fast.kernels.tiles import combine, inner_products, load, locate_rows, locate_tile, span, store


@triton.jit
def score_queries_forward(
    features,
    directions,
    biases,
    scores,
    predictions,
    slopes,
    SCORE: tl.constexpr,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    episode, queries = locate_rows(features.rows, ROWS)
    summary = empty_summary(ROWS)
    step = 0
    while step * WAYS < biases.rows:
        classes = span(step, WAYS)
        bias = load(biases, episode, classes, 0)
        logits = inner_products(features, directions, episode, queries, classes, COLUMNS) + bias[None, :]
        summary = absorb(summary, logits, classes, biases.rows)
        if slopes is not None:
            store(slopes, episode, queries[:, None], classes[None, :], logits)
        step += 1
    store_scores(scores, predictions, episode, queries, summary, SCORE)
    if slopes is not None:
        _logits_to_slopes(slopes, episode, queries, summary, SCORE, WAYS)


@triton.jit
def _logits_to_slopes(slopes, episode, queries, summary, SCORE: tl.constexpr, WAYS: tl.constexpr):
    """Rewrite this program's logits in place. A thread may read what another wrote, hence the barriers."""
    tl.debug_barrier()
    step = 0
    while step * WAYS < slopes.columns:
        classes = span(step, WAYS)
        logits = load(slopes, episode, queries[:, None], classes[None, :])
        values = slopes_of(summary, logits, classes, slopes.columns, SCORE)
        tl.debug_barrier()
        store(slopes, episode, queries[:, None], classes[None, :], values)
        step += 1


@triton.jit
def _grad_features(
    program, grad, slopes, directions, out, ROWS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr
):
    episode, queries, columns = locate_tile(program, out, ROWS, COLUMNS)
    scale = load(grad, episode, queries[None, :], 0)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0
    while step * TERMS < directions.rows:
        classes = span(step, TERMS)[:, None]
        rows = load(directions, episode, classes, columns[None, :])
        sums += combine(scale * load(slopes, episode, queries[None, :], classes), rows)
        step += 1
    store(out, episode, queries[:, None], columns[None, :], sums)


@triton.jit
def _grad_weights(
    program, grad, slopes, features, out, ROWS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr
):
    episode, classes, columns = locate_tile(program, out, ROWS, COLUMNS)
    is_bias = columns[None, :] == features.columns  # the weight of a feature that is always 1
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0
    while step * TERMS < features.rows:
        queries = span(step, TERMS)[:, None]
        rows = tl.where(is_bias, 1.0, load(features, episode, queries, columns[None, :]))
        shares = load(grad, episode, queries, 0) * load(slopes, episode, queries, classes[None, :])
        sums += combine(shares, rows)
        step += 1
    store(out, episode, classes[:, None], columns[None, :], sums)


@triton.jit(do_not_specialize=["weight_programs"])
def score_queries_backward(
    grad,
    slopes,
    features,
    directions,
    grad_features,
    grad_weights,
    weight_programs,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    if program < weight_programs:
        if grad_weights is not None:
            _grad_weights(program, grad, slopes, features, grad_weights, ROWS, TERMS, COLUMNS)
    elif grad_features is not None:
        program -= weight_programs
        _grad_features(program, grad, slopes, directions, grad_features, ROWS, TERMS, COLUMNS)


def forward(
    features: Tensor, weights: Tensor, score: str, scores: Tensor, predictions: Tensor, slopes: Tensor | None
) -> None:
    """`slopes` [E, Q, N], if given, gets what the backward pass needs."""
    episodes, queries, _ = features.shape
    inputs = map(batch, (features, weights[..., :-1], weights[..., -1]))
    outputs = map(optional_batch, (scores, predictions, slopes))
    programs = episodes * blocks(queries, PRODUCT_TILE["ROWS"])
    launch(score_queries_forward, scores.device, programs, *inputs, *outputs, SCORE=score, **PRODUCT_TILE)


def backward(
    grad: Tensor,
    slopes: Tensor,
    features: Tensor,
    weights: Tensor,
    grad_features: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    outputs = grad_features, grad_weights
    counts = [0 if out is None else combine_programs(out) for out in outputs]
    tensors = map(optional_batch, (grad, slopes, features, weights[..., :-1], *outputs))
    launch(score_queries_backward, grad.device, sum(counts), *tensors, counts[1], **COMBINE_TILE)
