"""From episodes, given as indices into embedded images, to scores."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hypermix_fast.errors import check_choice
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import check_indices, signature
from hypermix_fast.ops.logits import SCORES, Score, class_logits, normalize_weights, score_logits
from hypermix_fast.ops.precision import widen

_check = signature(codes="n D+1", features="n D", support="E N>0 K>0: index", queries="E Q: index")


@torch.no_grad()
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

    codes [n, D+1], features [n, D], support [E, N, K], queries [E, Q] -> (score [E, Q], prediction [E, Q]).
    A class's weights are the mean of its K codes, passed through `normalize_weights` if `normalize` is set.
    """
    _check(codes, features, support, queries)
    check_choice("score", score, SCORES)
    check_indices("support", support, len(codes))
    check_indices("queries", queries, len(codes))
    use_triton(backend, codes, features)
    codes = widen(codes)
    results = []
    for shots, asked in zip(support.split(16), queries.split(16), strict=True):
        weights = embedding_bag(shots.flatten(0, 1), codes, mode="mean").unflatten(0, shots.shape[:2])
        rows = features.index_select(0, asked.flatten()).unflatten(0, asked.shape)
        results.append(class_logits(rows, normalize_weights(weights) if normalize else weights))
    return score_logits(torch.cat(results), score)
