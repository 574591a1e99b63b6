"""From episodes, given as indices into embedded images, to scores."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hypermix_fast.common.errors import check_choice
from hypermix_fast.ops import rules
from hypermix_fast.ops.backend import Backend, Route, router
from hypermix_fast.ops.checks import check_indices, has_values
from hypermix_fast.ops.derivatives import without_derivatives
from hypermix_fast.ops.fused import launcher, score_buffers
from hypermix_fast.ops.logits import MIN_NORM, SCORES, Score, normalize_weights, score_logits
from hypermix_fast.ops.precision import in_full_precision
from hypermix_fast.ops.rows import sum_rows
from hypermix_fast.ops.score_queries import score_queries

_BLOCK_BYTES = 1 << 20  # of logits
_CHUNK_BYTES = 5 << 19  # of gathered rows a thread; smaller chunks lose more to overhead than they gain
_LARGE_BYTES = 1 << 28  # of rows and logits on a GPU, and in compiled code, whose loops are unrolled

_route = router(
    rules.score_episodes, codes="n D+1", features="n D", support="E N>0 K>0: index", queries="E Q: index"
)
_forward = launcher(
    "score_episodes.forward",
    "Tensor codes, Tensor features, Tensor support, Tensor queries, str score, bool normalize, "
    "Tensor(a!) scores, Tensor(b!) predictions",
)


def score_episodes(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: Score = "msp",
    *,
    normalize: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Gather, aggregate and score whole episodes. Inference only: the result has no gradient.

    A class's weights are the mean of the codes of its K support images.

    Args:
        codes: [n, D+1], the D weights and then the bias that each of n images gives its class.
        features: [n, D], the features of the same images, for use as queries.
        support: [E, N, K], the indices of the K support images of each of N classes, in E episodes.
        queries: [E, Q], the indices of each episode's queries.
        score: "msp" (the top softmax probability), "log_odds" (its log-odds) or "top_logit".
        normalize: Whether to scale each class's D weights to unit length, as `normalize_weights` does.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        The score [E, Q] in float32 or wider, where higher means more likely known, and the prediction
        [E, Q] in int64.
    """
    route = _route(backend, codes, features, support, queries)
    check_choice("score", score, SCORES)
    inputs = codes, features, support, queries
    return without_derivatives("score_episodes", _score, *inputs, score, bool(normalize), route)


def _score(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: Score,
    normalize: bool,
    route: Route,
) -> tuple[Tensor, Tensor]:
    check_indices("support", support, codes.shape[0])
    check_indices("queries", queries, codes.shape[0])
    if codes.requires_grad or features.requires_grad:
        codes, features = codes.detach(), features.detach()
    if route == "kernel":
        results = score_buffers(features, queries.shape)
        _forward(codes, features, support, queries, score, normalize, *results)
        return results
    if has_values(codes):
        part, budget = partial(_score_in_cache, score=score, normalize=normalize), _BLOCK_BYTES
        # Otherwise torch would copy the tables for every chunk.
        codes, features = codes.contiguous(), features.contiguous()
        episode_bytes = 4 * support.shape[1] * queries.shape[1]
    else:
        backend: Backend = "auto" if route == "matmul" else "torch"
        part = partial(_score_at_once, score=score, normalize=normalize, backend=backend)
        budget = _LARGE_BYTES
        episode_bytes = 4 * (support.shape[1] + queries.shape[1]) * (support.shape[1] + codes.shape[1])
    blocks = partial(_in_blocks, part, _episodes_in(budget, episode_bytes), support, queries)
    return in_full_precision(blocks, codes, features)


def _in_blocks(
    score: Callable[..., tuple[Tensor, Tensor]],
    block: int,
    support: Tensor,
    queries: Tensor,
    codes: Tensor,
    features: Tensor,
) -> tuple[Tensor, Tensor]:
    """Score a block of episodes at a time, so that memory does not grow with their number."""
    if queries.shape[0] <= block:
        scores, predictions = score(codes, features, support, queries)
        return scores.contiguous(), predictions.contiguous()
    scores = features.new_empty(queries.shape)
    predictions = queries.new_empty(queries.shape, dtype=torch.int64)
    for start in range(0, queries.shape[0], block):
        part = slice(start, start + block)
        scores[part], predictions[part] = score(codes, features, support[part], queries[part])
    return scores, predictions


def _gather(codes: Tensor, features: Tensor, support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of each class's codes [E, N, D+1], and the queries' features [E, Q, D]."""
    episodes, ways, shots = support.shape
    starts = torch.arange(0, support.numel(), shots, dtype=support.dtype, device=support.device)
    sums = sum_rows(codes, support.flatten(), starts).view(episodes, ways, codes.shape[1])
    return sums, features.index_select(0, queries.flatten()).view(*queries.shape, features.shape[1])


def _score_at_once(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: Score,
    normalize: bool,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    sums, rows = _gather(codes, features, support, queries)
    weights = sums / support.shape[2]
    return score_queries(rows, normalize_weights(weights) if normalize else weights, score, backend=backend)


def _score_in_cache(
    codes: Tensor, features: Tensor, support: Tensor, queries: Tensor, score: Score, normalize: bool
) -> tuple[Tensor, Tensor]:
    """On a CPU, rows are gathered and used a chunk at a time, while they are still in the cache."""
    episodes, ways, _ = support.shape
    chunk = _episodes_in(
        _CHUNK_BYTES * torch.get_num_threads(), 4 * (ways + queries.shape[1]) * features.shape[1]
    )
    if episodes <= chunk:
        return score_logits(_chunk_logits(codes, features, support, queries, normalize).mT, score)
    chunks = zip(support.split(chunk), queries.split(chunk), strict=True)
    logits = torch.cat([_chunk_logits(codes, features, *indices, normalize) for indices in chunks])
    return score_logits(logits.mT, score)


def _chunk_logits(
    codes: Tensor, features: Tensor, support: Tensor, queries: Tensor, normalize: bool
) -> Tensor:
    """[E, N, Q]. The mean and the norm are applied to the logits, which saves passes over the weights."""
    sums, rows = _gather(codes, features, support, queries)
    (directions, bias), shots = sums.split_with_sizes([features.shape[1], 1], 2), support.shape[2]
    if not normalize:
        return torch.baddbmm(bias, directions, rows.mT, beta=1 / shots, alpha=1 / shots)
    norm = torch.linalg.vector_norm(directions, dim=2, keepdim=True).clamp_min(MIN_NORM * shots)
    return torch.bmm(directions, rows.mT).div_(norm).add_(bias, alpha=1 / shots)


def _episodes_in(budget: int, episode_bytes: int) -> int:
    return max(budget // max(episode_bytes, 1), 1)
