"""From episode indices to scores in one kernel: gather, average, normalise, multiply, score.

An episode reads N * K codes and Q features, mostly from L2, and writes 12 bytes a query. A program
owns up to 32 queries of an episode. It builds 8 classes' weights a slice of columns at a time and
uses each slice at once, so the weights never exist in memory. The norm is applied to the logits.

With many ways that would rebuild the weights too often. One launch then writes them to memory, and
`score_queries` scores the queries on tensor cores.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import WITH_ASSERTS, Launch, aligned_rows, launch, row_programs
from hypermix_fast.kernels.logits import MIN_NORM, absorb, empty_summary, store_scores
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.products import FEW_WAYS, add_products, lane_span, no_products, total_products
from hypermix_fast.kernels.score_queries import scoring
from hypermix_fast.kernels.tiles import check_index, load, locate_rows, read, span, store, table_rows

TILE = {"ROWS": 32, "WAYS": 8, "SHOTS": 5, "COLUMNS": 64, "num_warps": 4}
_WEIGHTS_TILE = {"ROWS": 1, "SHOTS": 5, "COLUMNS": 256, "num_warps": 1}
_MAX_SCRATCH = 1 << 26  # weights and logits in memory at once


@triton.jit
def _mean_code(table, support, episode, classes, columns, SHOTS: tl.constexpr):
    """The mean of each class's codes, shaped for `add_products`."""
    sums = tl.zeros((columns.shape[0], classes.shape[0], columns.shape[2]), tl.float32)
    step = 0
    while step * SHOTS < support.columns:
        for shot in tl.static_range(SHOTS):  # unrolled, so that the loads are in flight together
            rows = table_rows(table, support, episode, classes[None, :, None], step * SHOTS + shot)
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
        sums += load(biases, 0, table_rows(biases, support, episode, classes[:, None], shots), 0)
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
    episode, asked = locate_rows(tl.program_id(0), queries.rows, ROWS)
    check_index(read(queries, episode, asked, 0), features.rows)
    query_rows = table_rows(features, queries, episode, asked[None, :, None], 0)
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


@triton.jit
def score_episodes_weights(
    directions,
    biases,
    support,
    out,
    out_biases,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SHOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    episode, classes = locate_rows(tl.program_id(0), support.rows, ROWS)
    store(out_biases, episode, classes, 0, _mean_bias(biases, support, episode, classes, 8))
    norms = tl.full((ROWS,), 1.0, tl.float32)
    if NORMALIZE:
        squares = tl.zeros((ROWS,), tl.float32)
        step = 0
        while step * COLUMNS < out.columns:
            weights = _mean_code(directions, support, episode, classes, lane_span(step, COLUMNS), SHOTS)
            squares += tl.sum(tl.sum(weights * weights, 0), 1)
            step += 1
        norms = tl.maximum(tl.sqrt(squares), MIN_NORM)
    step = 0
    while step * COLUMNS < out.columns:
        columns = lane_span(step, COLUMNS)
        weights = _mean_code(directions, support, episode, classes, columns, SHOTS)
        store(out, episode, classes[None, :, None], columns, weights / norms[None, :, None])
        step += 1


@planned
def forward(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: str,
    normalize: bool,
    scores: Tensor,
    predictions: Tensor,
) -> Iterator[Launch]:
    tables, (episodes, ways, _) = (codes[None, :, :-1], codes[None, :, -1]), support.shape
    settings = {"NORMALIZE": normalize, **WITH_ASSERTS}
    if ways <= FEW_WAYS:
        args = *tables, features[None], support, queries, scores, predictions
        yield launch(
            score_episodes_forward, row_programs(queries, TILE), *args, SCORE=score, **TILE, **settings
        )
        return
    chunk = max(min(_MAX_SCRATCH // (ways * (codes.shape[1] + queries.shape[1])), episodes), 1)
    scratch = aligned_rows(scores.new_empty(chunk, ways, codes.shape[1]))
    logits = scores.new_empty(chunk, queries.shape[1], ways)
    for shots, asked, *results in zip(
        *(x.split(chunk) for x in (support, queries, scores, predictions)), strict=True
    ):
        weights = scratch[: len(shots), :, :-1], scratch[: len(shots), :, -1]
        programs = row_programs(shots, _WEIGHTS_TILE)
        yield launch(score_episodes_weights, programs, *tables, shots, *weights, **_WEIGHTS_TILE, **settings)
        yield from scoring(
            features, asked, *weights, score, results[0], results[1], None, logits[: len(shots)]
        )
