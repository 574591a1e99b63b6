"""Logits, score and prediction in one pass.

Forward reads Q * D features and N * (D+1) weights an episode, and writes 12 bytes a query. A program
owns a block of queries and takes the classes a tile at a time; the logits stay in its registers.
When a gradient is wanted it also saves the score's slope with respect to each logit, which makes backward
two plain products in one launch, with each tile written by one program.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Generator, Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels import softmax_max
from hypermix_fast.kernels.launch import (
    WITH_ASSERTS,
    Launch,
    aligned_rows,
    batch,
    blocks,
    launch,
    row_programs,
    tile_programs,
)
from hypermix_fast.kernels.logits import absorb, empty_summary, slopes_of, store_scores
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.products import (
    PRODUCT_TILE,
    SUM_TILE,
    inner_products,
    product_tile,
    sum_tile,
    weighted_sums,
    weighted_tile,
)
from hypermix_fast.kernels.tiles import (
    check_index,
    is_first_column,
    load,
    locate_rows,
    locate_tile,
    read,
    span,
    store,
    table_rows,
)

_COPY_TILE = {"ROWS": 8, "COLUMNS": 128, "num_warps": 4}
_FUSED_WAYS = 32  # scoring a wider tile of logits would spill registers


@triton.jit
def score_queries_align(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    episode, rows, columns = locate_tile(tl.program_id(0), out, ROWS, COLUMNS)
    store(
        out, episode, rows[:, None], columns[None, :], read(source, episode, rows[:, None], columns[None, :])
    )


@triton.jit
def _logits(features, index, directions, biases, episode, queries, classes, COLUMNS: tl.constexpr):
    """[queries, classes]. If there is an `index`, it names each query's row of `features`."""
    rows = queries
    if index is not None:
        check_index(read(index, episode, queries, 0), features.rows)
        rows = table_rows(features, index, episode, queries, 0)
    bias = load(biases, episode, classes, 0)
    return inner_products(features, directions, episode, rows, classes, COLUMNS) + bias[None, :]


@triton.jit
def score_queries_logits(
    features, index, directions, biases, out, ROWS: tl.constexpr, WAYS: tl.constexpr, COLUMNS: tl.constexpr
):
    episode, queries, classes = locate_tile(tl.program_id(0), out, ROWS, WAYS)
    logits = _logits(features, index, directions, biases, episode, queries, classes, COLUMNS)
    store(out, episode, queries[:, None], classes[None, :], logits)


@triton.jit
def score_queries_forward(
    features,
    index,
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
    episode, queries = locate_rows(tl.program_id(0), scores.rows, ROWS)
    summary = empty_summary(ROWS)
    step = 0
    while step * WAYS < biases.rows:
        classes = span(step, WAYS)
        logits = _logits(features, index, directions, biases, episode, queries, classes, COLUMNS)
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


@triton.jit(do_not_specialize=["weight_programs"])
def score_queries_backward(
    grad,
    slopes,
    slopes_by_class,
    features,
    directions,
    grad_features,
    grad_directions,
    grad_biases,
    weight_programs,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    if program < weight_programs:
        if grad_directions is not None:
            episode, classes, columns = locate_tile(program, grad_directions, ROWS, COLUMNS)
            sums, totals = weighted_sums(slopes, grad, features, episode, classes, columns, TERMS)
            store(grad_directions, episode, classes[:, None], columns[None, :], sums)
            if is_first_column(program, grad_directions, COLUMNS):
                store(grad_biases, episode, classes, 0, totals)
    elif grad_features is not None:
        program -= weight_programs
        weighted_tile(program, slopes_by_class, None, directions, grad, grad_features, ROWS, TERMS, COLUMNS)


def scoring(
    features: Tensor,
    index: Tensor | None,
    directions: Tensor,
    biases: Tensor,
    score: str,
    scores: Tensor,
    predictions: Tensor,
    slopes: Tensor | None,
    logits: Tensor,
) -> Iterator[Launch]:
    """With `index` [E, Q], the queries are rows of one table of features [n, D].

    `logits` [E, Q, N] is scratch, which is only allocated if there are many ways.
    """
    ways = biases.shape[1]
    fused = ways <= _FUSED_WAYS
    tile = product_tile(scores, features, directions, max_rows=64 if fused and slopes is not None else 128)
    table = features if index is None else batch(features[None])._replace(episode_stride=0)
    inputs, settings = (table, index, directions, biases), {**tile, **({} if index is None else WITH_ASSERTS)}
    programs = row_programs(scores, tile)
    if fused:
        yield launch(
            score_queries_forward, programs, *inputs, scores, predictions, slopes, SCORE=score, **settings
        )
        return
    # The classes are shared out too, which lets one episode fill the GPU. The logits go through memory.
    yield launch(score_queries_logits, programs * blocks(ways, tile["WAYS"]), *inputs, logits, **settings)
    yield softmax_max.scoring(logits, score, scores, predictions)
    if slopes is not None:
        yield softmax_max.differentiating(logits, score, None, slopes)


def _aligned(directions: Tensor) -> Generator[Launch, None, Tensor]:
    """Rows of D+1 weights are an odd distance apart, which makes tensor-core tiles up to 3 times slower."""
    _, ways, _ = directions.shape
    # On an H100 the copy costs more than it saves for half precision with few ways.
    if (directions.stride(1) % 16 == 0 and directions.stride(2) == 1) or (
        directions.itemsize < 4 and ways <= 32
    ):
        return directions
    copy = aligned_rows(directions)
    yield launch(score_queries_align, tile_programs(copy, _COPY_TILE), directions, copy, **_COPY_TILE)
    return copy


@planned
def forward(
    features: Tensor, weights: Tensor, score: str, scores: Tensor, predictions: Tensor, slopes: Tensor | None
) -> Iterator[Launch]:
    """`slopes` [E, Q, N], if given, gets what the backward pass needs."""
    directions = weights[..., :-1]
    if product_tile(scores, features, directions) is not PRODUCT_TILE:
        directions = yield from _aligned(directions)
    logits = scores.new_empty(*scores.shape, weights.shape[1])
    yield from scoring(
        features, None, directions, weights[..., -1], score, scores, predictions, slopes, logits
    )


@planned
def backward(
    grad: Tensor,
    slopes: Tensor,
    features: Tensor,
    weights: Tensor,
    grad_features: Tensor | None,
    grad_weights: Tensor | None,
) -> Iterator[Launch]:
    directions, tile = weights[..., :-1], sum_tile(weights.shape[1], features.dtype)
    if tile is not SUM_TILE and grad_features is not None:
        directions = yield from _aligned(directions)
    split = (None, None) if grad_weights is None else (grad_weights[..., :-1], grad_weights[..., -1])
    weight_programs = tile_programs(split[0], tile)
    args = grad, slopes, slopes.mT, features, directions, grad_features, *split, weight_programs
    yield launch(score_queries_backward, weight_programs + tile_programs(grad_features, tile), *args, **tile)
