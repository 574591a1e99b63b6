"""From episode indices to scores in one kernel: gather, average, normalise, multiply, score.

An episode reads N * K codes and Q features, mostly from L2, and writes 12 bytes a query. A program
owns up to 32 queries of an episode. It builds 8 classes' weights a slice of columns at a time and
uses each slice at once, so the weights never exist in memory. The norm is applied to the logits.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import WITH_ASSERTS, batch, blocks, launch
from hypermix_fast.kernels.logits import absorb, empty_summary, store_scores
from hypermix_fast.kernels.tiles import (
    add_products,
    check_index,
    lane_span,
    load,
    locate_rows,
    no_products,
    read,
    safe_index,
    span,
    total_products,
)

TILE = {"ROWS": 32, "WAYS": 8, "SHOTS": 5, "COLUMNS": 64, "num_warps": 4}
MIN_NORM = tl.constexpr(1e-12)  # as in the torch formula


@triton.jit
def _table_rows(table, indices, episode, rows, column):
    """The rows of `table` that `indices` names. Padding and bad indices become a row past its end."""
    named = read(indices, episode, rows, column)
    present = (rows < indices.rows) & (column < indices.columns)
    return tl.where(present, safe_index(named, table.rows), table.rows)


@triton.jit
def _mean_code(table, support, episode, classes, columns, SHOTS: tl.constexpr):
    """The mean of each class's codes, shaped for `add_products`."""
    sums = tl.zeros((columns.shape[0], classes.shape[0], columns.shape[2]), tl.float32)
    step = 0
    while step * SHOTS < support.columns:
        for shot in tl.static_range(SHOTS):  # unrolled, so that the loads are in flight together
            rows = _table_rows(table, support, episode, classes[None, :, None], step * SHOTS + shot)
            sums += load(table, 0, rows, columns)
        step += 1
    return sums / support.columns


@triton.jit
def _mean_bias(biases, support, episode, classes, SHOTS: tl.constexpr):
    """[classes] of the mean of each class's biases. It meets every index once, so it checks them."""
    sums = tl.zeros((classes.shape[0], SHOTS), tl.float32)
    step = 0
    while step * SHOTS < support.columns:
        shots = span(step, SHOTS)[None, :]
        check_index(read(support, episode, classes[:, None], shots), biases.rows)
        sums += load(biases, 0, _table_rows(biases, support, episode, classes[:, None], shots), 0)
        step += 1
    return tl.sum(sums, 1) / support.columns


@triton.jit
def score_episodes_forward(
    directions,
    biases,
    features,
    support,
    queries,
    scores,
    predictions,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
    SHOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    episode, asked = locate_rows(queries.rows, ROWS)
    check_index(read(queries, episode, asked, 0), features.rows)
    query_rows = _table_rows(features, queries, episode, asked[None, :, None], 0)
    summary = empty_summary(ROWS)
    class_step = 0
    while class_step * WAYS < support.rows:
        classes = span(class_step, WAYS)
        bias = _mean_bias(biases, support, episode, classes, WAYS)
        partial = no_products(ROWS, WAYS)
        squares = tl.zeros((WAYS, partial.shape[2]), tl.float32)
        step = 0
        while step * COLUMNS < features.columns:
            columns = lane_span(step, COLUMNS)
            rows = load(features, 0, query_rows, columns)
            weights = _mean_code(directions, support, episode, classes, columns, SHOTS)
            partial = add_products(partial, rows, weights)
            squares += tl.sum(weights * weights, 0)
            step += 1
        logits = total_products(partial)
        if NORMALIZE:
            logits /= tl.maximum(tl.sqrt(tl.sum(squares, 1)), MIN_NORM)[None, :]
        summary = absorb(summary, logits + bias[None, :], classes, support.rows)
        class_step += 1
    store_scores(scores, predictions, episode, asked, summary, SCORE)


def forward(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: str,
    normalize: bool,
    scores: Tensor,
    predictions: Tensor,
) -> None:
    tables = codes[None, :, :-1], codes[None, :, -1], features[None]
    tensors = map(batch, (*tables, support, queries, scores, predictions))
    programs = len(queries) * blocks(queries.shape[1], TILE["ROWS"])
    settings = {"SCORE": score, "NORMALIZE": normalize, **TILE, **WITH_ASSERTS}
    launch(score_episodes_forward, scores.device, programs, *tensors, **settings)
