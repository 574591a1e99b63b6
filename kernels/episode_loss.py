"""An episode's cross-entropy, in two launches each way.

Forward, the first launch averages the codes into class weights, and the second takes each query from its
logits to its loss. When a gradient is wanted it also saves the loss's slope with respect to each logit.
Backward, the first launch writes the gradients of the class weights, the features and the query labels, and
the second passes the first of those on to the codes and the support labels. None uses atomics.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.aggregate_codes import averaging, spreading
from hypermix_fast.kernels.launch import Launch, aligned_rows, launch, row_programs, tile_programs
from hypermix_fast.kernels.logits import MIN_NORM, NO_RIVAL
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.products import (
    inner_products,
    product_tile,
    sum_tile,
    weighted_sums,
    weighted_tile,
    without_padding,
)
from hypermix_fast.kernels.tiles import is_first_column, load, locate_rows, locate_tile, span, store

_NARROW = tl.constexpr(8)  # classes at a time where there is no product, so that few registers are needed


@triton.jit
def _inverse_norms(directions, episode, classes):
    COLUMNS: tl.constexpr = max(1024 // classes.shape[0], 32)
    squares = tl.zeros((classes.shape[0], COLUMNS), tl.float32)
    step = 0
    while step * COLUMNS < directions.columns:
        tile = load(directions, episode, classes[:, None], span(step, COLUMNS)[None, :])
        squares += tile * tile
        step += 1
    return 1 / tl.maximum(tl.sqrt(tl.sum(squares, 1)), MIN_NORM)


@triton.jit
def _logits_and_labels(products, biases, scales, labels, episode, queries, classes):
    """Both are [queries, classes]. An absent class, whose scale is 0, gets no probability and no label."""
    absent = (load(scales, episode, classes, 0) == 0)[None, :]
    logits = tl.where(absent, NO_RIVAL, products + load(biases, episode, classes, 0)[None, :])
    return logits, tl.where(absent, 0.0, load(labels, episode, queries[:, None], classes[None, :])), absent


@triton.jit
def episode_loss_forward(
    features,
    labels,
    directions,
    biases,
    scales,
    inverse_norms,
    losses,
    products,
    slopes,
    label_slopes,
    UNKNOWN: tl.constexpr,
    ROWS: tl.constexpr,
    WAYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    episode, queries = locate_rows(tl.program_id(0), features.rows, ROWS)
    # The top logit so far, the sum of exp(logit - top), the labels' sum, and that of label * (top - logit).
    top = tl.full((ROWS,), 0.0 if UNKNOWN else NO_RIVAL, tl.float32)
    total = tl.full((ROWS,), 1.0 if UNKNOWN else 0.0, tl.float32)
    mass, gap = load(labels, episode, queries, biases.rows), tl.zeros((ROWS,), tl.float32)
    step = 0
    while step * WAYS < biases.rows:
        classes = span(step, WAYS)
        tile = inner_products(features, directions, episode, queries, classes, COLUMNS)
        if inverse_norms is not None:
            factors = _inverse_norms(directions, episode, classes)
            tile *= factors[None, :]
            if tl.program_id(0) % tl.cdiv(features.rows, ROWS) == 0:
                store(inverse_norms, episode, classes, 0, factors)
        if products is not None:
            store(products, episode, queries[:, None], classes[None, :], tile)
        logits, targets, _ = _logits_and_labels(tile, biases, scales, labels, episode, queries, classes)
        new_top = tl.maximum(top, tl.max(logits, 1))
        gaps = new_top[:, None] - logits
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(-gaps), 1)
        gap += mass * (new_top - top) + tl.sum(targets * gaps, 1)
        mass += tl.sum(targets, 1)
        top = new_top
        step += 1
    log_total = tl.log(total)
    store(losses, episode, queries, 0, tl.where(mass == 0, 0.0, gap + mass * log_total))

    if products is not None:
        tl.debug_barrier()  # a thread may read what another wrote
        is_padding = (mass == 0)[:, None]
        step = 0
        while step * _NARROW < biases.rows:
            classes = span(step, _NARROW)
            tile = load(products, episode, queries[:, None], classes[None, :])
            logits, targets, absent = _logits_and_labels(
                tile, biases, scales, labels, episode, queries, classes
            )
            surprise = top[:, None] - logits + log_total[:, None]  # minus the log-probability
            values = tl.where(is_padding, 0.0, mass[:, None] * tl.exp(-surprise) - targets)
            store(slopes, episode, queries[:, None], classes[None, :], values)
            if label_slopes is not None:
                _store_label_slopes(
                    label_slopes, episode, queries, classes, surprise, absent, mass, biases.rows
                )
            step += 1
        if label_slopes is not None and UNKNOWN:
            surprise = top + log_total
            store(label_slopes, episode, queries, biases.rows, _finite_padding(surprise, mass))


@triton.jit
def _finite_padding(values, mass):
    return tl.where((mass == 0) & (values * 0 != 0), 0.0, values)


@triton.jit
def _store_label_slopes(out, episode, queries, classes, surprise, absent, mass, ways):
    columns = tl.where(classes < ways, classes, out.columns)  # the unknown class's column is written apart
    values = tl.where(absent, 0.0, _finite_padding(surprise, mass[:, None]))
    store(out, episode, queries[:, None], columns[None, :], values)


@triton.jit
def _pull(grad, slopes, products, episode, classes, TERMS: tl.constexpr):
    """[classes]: the gradient of each class's unit weights, projected onto those weights."""
    sums = tl.zeros((TERMS, classes.shape[0]), tl.float32)
    step = 0
    while step * TERMS < slopes.rows:
        queries = span(step, TERMS)[:, None]
        shares = load(grad, episode, queries, 0) * load(slopes, episode, queries, classes[None, :])
        sums += tl.where(shares == 0, 0.0, shares * load(products, episode, queries, classes[None, :]))
        step += 1
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["weights_end", "features_end"])
def episode_loss_grad_queries(
    grad,
    products,
    slopes,
    slopes_by_class,
    label_slopes,
    features,
    directions,
    inverse_norms,
    grad_directions,
    grad_biases,
    grad_features,
    grad_labels,
    weights_end,
    features_end,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    if program < weights_end:
        if grad_directions is not None:
            _grad_weights(
                program, grad, products, slopes, features, directions, inverse_norms,
                grad_directions, grad_biases, ROWS, TERMS, COLUMNS,
            )  # fmt: skip
    elif program < features_end:
        if grad_features is not None:
            operands = slopes_by_class, inverse_norms, directions
            weighted_tile(program - weights_end, *operands, grad, grad_features, ROWS, TERMS, COLUMNS)
    elif grad_labels is not None:
        episode, queries, columns = locate_tile(program - features_end, grad_labels, ROWS, COLUMNS)
        values = load(label_slopes, episode, queries[:, None], columns[None, :])
        values *= load(grad, episode, queries[:, None], 0)
        store(grad_labels, episode, queries[:, None], columns[None, :], values)


@triton.jit
def _grad_weights(
    program,
    grad,
    products,
    slopes,
    features,
    directions,
    inverse_norms,
    out,
    out_biases,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    episode, classes, columns = locate_tile(program, out, ROWS, COLUMNS)
    sums, totals = weighted_sums(slopes, grad, features, episode, classes, columns, TERMS)
    sums = without_padding(sums, slopes, grad, features, episode, classes, columns)
    if inverse_norms is not None:
        factors = load(inverse_norms, episode, classes, 0)
        # A norm that was clamped is a constant, so nothing is projected out.
        pull = tl.where(factors < 1 / MIN_NORM, _pull(grad, slopes, products, episode, classes, TERMS), 0.0)
        own = load(directions, episode, classes[:, None], columns[None, :])
        sums = (sums - own * (factors * pull)[:, None]) * factors[:, None]
    store(out, episode, classes[:, None], columns[None, :], sums)
    if is_first_column(program, out, COLUMNS):
        store(out_biases, episode, classes, 0, totals)


@planned
def forward(
    codes: Tensor,
    support_labels: Tensor,
    features: Tensor,
    query_labels: Tensor,
    normalize: bool,
    losses: Tensor,
    classes: Tensor,
    saved: Tensor | None,
    label_slopes: Tensor | None,
) -> Iterator[Launch]:
    """`classes` [E, N, at least D+3] and `saved` [E, 2, Q, N] get what the backward pass needs."""
    weights, scales, inverse_norms = _parts(classes, codes, normalize)
    yield averaging(codes, support_labels, weights, scales)
    tile = product_tile(losses, features, weights, max_rows=64, max_ways=32)
    inputs = features, query_labels, weights[..., :-1], weights[..., -1], scales
    outputs = inverse_norms, losses, *([None, None] if saved is None else saved.unbind(1)), label_slopes
    unknown = query_labels.shape[2] > weights.shape[1]
    yield launch(
        episode_loss_forward, row_programs(features, tile), *inputs, *outputs, UNKNOWN=unknown, **tile
    )


@planned
def backward(
    grad: Tensor,
    codes: Tensor,
    support_labels: Tensor,
    features: Tensor,
    normalize: bool,
    classes: Tensor,
    saved: Tensor,
    label_slopes: Tensor | None,
    grad_codes: Tensor | None,
    grad_support_labels: Tensor | None,
    grad_features: Tensor | None,
    grad_query_labels: Tensor | None,
) -> Iterator[Launch]:
    weights, scales, inverse_norms = _parts(classes, codes, normalize)
    (products, slopes), tile = saved.unbind(1), sum_tile(weights.shape[1], features.dtype)
    grad_weights = aligned_rows(weights)
    to_support = grad_codes is not None or grad_support_labels is not None
    split = (grad_weights[..., :-1], grad_weights[..., -1]) if to_support else (None, None)
    outputs = split[0], grad_features, grad_query_labels
    *ends, programs = accumulate(tile_programs(out, tile) for out in outputs)
    inputs = grad, products, slopes, slopes.mT, label_slopes, features, weights[..., :-1], inverse_norms
    yield launch(episode_loss_grad_queries, programs, *inputs, *split, *outputs[1:], *ends, **tile)
    if to_support:
        yield spreading(grad_weights, codes, support_labels, scales, grad_codes, grad_support_labels)


def _parts(classes: Tensor, codes: Tensor, normalize: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each class's weights, 1 / its total label weight and 1 / its norm share a buffer, to save host time."""
    width = codes.shape[2]
    return classes[..., :width], classes[..., width], classes[..., width + 1] if normalize else None
