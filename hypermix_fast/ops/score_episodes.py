"""From episodes, given as indices into embedded images, to scores."""

from functools import partial

import torch
from torch import Tensor

from hypermix_fast.common.errors import check_choice
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import check_indices, signature
from hypermix_fast.ops.derivatives import without_derivatives
from hypermix_fast.ops.fused import launcher, score_buffers
from hypermix_fast.ops.logits import MIN_NORM, SCORES, Score, score_logits
from hypermix_fast.ops.precision import in_full_precision
from hypermix_fast.ops.rows import sum_rows

_BLOCK_BYTES = 1 << 20  # of logits
_CHUNK_BYTES = 5 << 19  # of gathered rows a thread; smaller chunks lose more to overhead than they gain
_LARGE_CHUNK_BYTES = 1 << 28  # on a GPU, and in compiled code, whose loops are unrolled

_check = signature(codes="n D+1", features="n D", support="E N>0 K>0: index", queries="E Q: index")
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
    _check(codes, features, support, queries)
    check_choice("score", score, SCORES)
    inputs = codes, features, support, queries
    return without_derivatives("score_episodes", _score, *inputs, score, normalize, backend)


def _score(
    codes: Tensor,
    features: Tensor,
    support: Tensor,
    queries: Tensor,
    score: Score,
    normalize: bool,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    check_indices("support", support, codes.shape[0])
    check_indices("queries", queries, codes.shape[0])
    if codes.requires_grad or features.requires_grad:
        codes, features = codes.detach(), features.detach()
    if use_triton(backend, codes, features):
        results = score_buffers(features, queries.shape)
        _forward(codes, features, support, queries, score, normalize, *results)
        return results
    formula = partial(_formula, support=support, queries=queries, score=score, normalize=normalize)
    return in_full_precision(formula, codes, features)


def _formula(
    codes: Tensor, features: Tensor, support: Tensor, queries: Tensor, score: Score, normalize: bool
) -> tuple[Tensor, Tensor]:
    """Score a block of episodes at a time, so that memory does not grow with their number."""
    tables = codes.contiguous(), features.contiguous()  # or torch would copy them for every chunk
    block = _episodes_in(_BLOCK_BYTES, 4 * support.shape[1] * queries.shape[1])
    if queries.shape[0] <= block:
        scores, predictions = score_logits(_logits(*tables, support, queries, normalize), score)
        return scores.contiguous(), predictions.contiguous()
    scores = features.new_empty(queries.shape)
    predictions = queries.new_empty(queries.shape, dtype=torch.int64)
    for start in range(0, queries.shape[0], block):
        part = slice(start, start + block)
        logits = _logits(*tables, support[part], queries[part], normalize)
        scores[part], predictions[part] = score_logits(logits, score)
    return scores, predictions


def _logits(codes: Tensor, features: Tensor, support: Tensor, queries: Tensor, normalize: bool) -> Tensor:
    """[E, Q, N]. Rows are gathered and used a chunk at a time, while they are still in the cache."""
    episodes, ways, _ = support.shape
    asked, width = queries.shape[1], features.shape[1]
    for_cache = codes.is_cpu and not torch.compiler.is_compiling()
    budget = _CHUNK_BYTES * torch.get_num_threads() if for_cache else _LARGE_CHUNK_BYTES
    chunk = _episodes_in(budget, 4 * (ways + asked) * width)
    if episodes <= chunk:
        return _chunk_logits(codes, features, support, queries, normalize).mT
    chunks = zip(support.split(chunk), queries.split(chunk), strict=True)
    return torch.cat([_chunk_logits(codes, features, *indices, normalize) for indices in chunks]).mT


def _chunk_logits(
    codes: Tensor, features: Tensor, support: Tensor, queries: Tensor, normalize: bool
) -> Tensor:
    """[E, N, Q]. The mean and the norm are applied to the logits, which saves passes over the weights."""
    episodes, ways, shots = support.shape
    asked, width = queries.shape[1], features.shape[1]
    starts = torch.arange(0, support.numel(), shots, dtype=support.dtype, device=support.device)
    sums = sum_rows(codes, support.flatten(), starts).view(episodes, ways, width + 1)
    directions, bias = sums.split_with_sizes([width, 1], 2)
    rows = features.index_select(0, queries.flatten()).view(episodes, asked, width).mT
    if not normalize:
        return torch.baddbmm(bias, directions, rows, beta=1 / shots, alpha=1 / shots)
    norm = torch.linalg.vector_norm(directions, dim=2, keepdim=True).clamp_min(MIN_NORM * shots)
    return torch.bmm(directions, rows).div_(norm).add_(bias, alpha=1 / shots)


def _episodes_in(budget: int, episode_bytes: int) -> int:
    return max(budget // max(episode_bytes, 1), 1)
