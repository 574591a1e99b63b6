"""Scores from logits that arrive a tile of classes at a time.

A row is summed up as (top, prediction, rival, rest): the top logit, its class, the best of the other
logits, and the sum of exp(other - rival). The top class is kept out of the sum, so nothing saturates.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from hypermix_fast.kernels.tiles import store

NO_RIVAL = tl.constexpr(-1e30)  # as in the torch formula
MIN_NORM = tl.constexpr(1e-12)  # likewise
_PAST_LAST_CLASS = tl.constexpr(2**31 - 1)


@triton.jit
def empty_summary(ROWS: tl.constexpr):
    nothing = tl.full((ROWS,), float("-inf"), tl.float32)
    return nothing, tl.zeros((ROWS,), tl.int32), nothing, tl.zeros((ROWS,), tl.float32)


@triton.jit
def absorb(summary, logits, classes, ways):
    """Add logits [rows, classes] to a summary. The first of equal logits wins, and NaN beats all."""
    top, prediction, rival, rest = summary
    classes = classes[None, :]
    logits = tl.where(classes < ways, logits, float("-inf"))

    # tl.max drops NaN, so a NaN's class is ranked below zero and one minimum finds either winner.
    is_nan = logits != logits
    logits = tl.where(is_nan, float("-inf"), logits)
    best = tl.max(logits, 1)
    rank = tl.where(logits == best[:, None], classes, _PAST_LAST_CLASS)
    first = tl.min(tl.where(is_nan, classes - _PAST_LAST_CLASS, rank), 1)
    wins = (best > top) | ((first < 0) & (top == top))
    prediction = tl.where(wins, tl.where(first < 0, first + _PAST_LAST_CLASS, first), prediction)
    beaten = tl.where(wins, top, float("-inf"))
    top = tl.where(wins, tl.where(first < 0, float("nan"), best), top)

    others = tl.where(classes == prediction[:, None], float("-inf"), logits)
    new_rival = tl.maximum(tl.maximum(rival, beaten), tl.max(others, 1))
    base = _finite(new_rival)
    rest = rest * tl.exp(rival - base) + tl.exp(beaten - base) + tl.sum(tl.exp(others - base[:, None]), 1)
    return top, prediction, new_rival, rest


@triton.jit
def score_of(summary, SCORE: tl.constexpr):
    top, _, rival, rest = summary
    if SCORE == "msp":
        # top - top is NaN for an infinite logit, as the softmax is.
        score = 1 / (1 + (top - top) + rest * tl.exp(rival - top))
    elif SCORE == "log_odds":
        score = top - tl.maximum(rival, NO_RIVAL) - tl.log(tl.maximum(rest, 1.0))
    else:
        score = top
    return score


@triton.jit
def store_scores(scores, predictions, episode, queries, summary, SCORE: tl.constexpr):
    store(scores, episode, queries, 0, score_of(summary, SCORE))
    store(predictions, episode, queries, 0, summary[1])


@triton.jit
def slopes_of(summary, logits, classes, ways, SCORE: tl.constexpr):
    """The score's derivative with respect to each of the logits [rows, classes]."""
    top, prediction, rival, rest = summary
    is_top = classes[None, :] == prediction[:, None]
    if SCORE == "top_logit":
        slopes = is_top.to(tl.float32)
    else:
        absent = is_top | (classes[None, :] >= ways)
        if SCORE == "log_odds":
            absent |= logits <= NO_RIVAL
        odds = tl.exp(tl.where(absent, float("-inf"), logits) - _finite(rival)[:, None])
        slopes = tl.where(is_top, 1.0, -odds / tl.maximum(rest, 1.0)[:, None])
        if SCORE == "msp":
            # The sigmoid of the log-odds: p * (1 - p) times their slope, with no subtraction.
            p = score_of(summary, SCORE)
            slopes *= (p * p * rest * tl.exp(rival - top))[:, None]
    return slopes


@triton.jit
def _finite(rival):
    return tl.where(rival == float("-inf"), 0.0, rival)
