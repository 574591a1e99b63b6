"""Torch formulas from class weights to logits, and from logits to scores."""

from typing import Literal, get_args

import torch
from torch import Tensor

from hypermix_fast.common.errors import check_choice
from hypermix_fast.ops.derivatives import transformed
from hypermix_fast.ops.precision import cast, in_full_precision, widen

Score = Literal["msp", "log_odds", "top_logit"]
LogitScore = Literal[Score, "entropy", "energy", "log_entropy"]
SCORES = get_args(Score)
LOGIT_SCORES = get_args(LogitScore)

# Stands in for a logit of -inf, so that a class with no rival has a finite score and gradient.
NO_RIVAL = -1e30
MIN_NORM = 1e-12
_FEW_WAYS = 24


def normalize_weights(weights: Tensor) -> Tensor:
    """Scale each class's D weights to unit L2 norm, and keep its bias.

    Args:
        weights: [..., D+1], with the bias last. A norm below 1e-12 counts as 1e-12.

    Returns:
        A tensor of the same shape and dtype.
    """
    directions, bias = widen(weights).split_with_sizes([weights.shape[-1] - 1, 1], -1)
    return cast(torch.cat([directions / weight_norms(directions), bias], -1), weights.dtype)


def weight_norms(directions: Tensor) -> Tensor:
    """[..., D] -> [..., 1], at least `MIN_NORM`."""
    if directions.requires_grad or transformed():  # vector_norm's second derivative is NaN for a zero row
        return directions.square().sum(-1, keepdim=True).clamp_min(MIN_NORM**2).sqrt()
    norms: Tensor = torch.linalg.vector_norm(directions, dim=-1, keepdim=True)
    return norms.clamp_min(MIN_NORM)


def class_logits(features: Tensor, weights: Tensor) -> Tensor:
    """Apply each episode's linear classifier to its queries.

    Args:
        features: [E, Q, D], the features of Q queries in each of E episodes.
        weights: [E, N, D+1], the D weights and then the bias of each of N classes.

    Returns:
        Logits [E, Q, N], in float32 or wider.
    """
    return in_full_precision(_affine, features, weights)


def score_logits(logits: Tensor, score: LogitScore = "msp") -> tuple[Tensor, Tensor]:
    """Predict a class from each row of logits, and score how likely it is that the class is a known one.

    Args:
        logits: [..., N]. A logit of -inf is a class that does not exist, and NaN makes the score NaN.
        score: "msp" (the top softmax probability), "log_odds" (its log-odds), "top_logit", "energy" (the
            logsumexp), "entropy" (minus the entropy) or "log_entropy" (minus the log of the entropy).
            "log_odds" and "log_entropy" rank as "msp" and "entropy" do, but never saturate.

    Returns:
        The score [...] in float32 or wider, where higher means more likely known, and the prediction [...].
        The first class wins a tie.
    """
    check_choice("score", score, LOGIT_SCORES)
    if score == "msp":
        return top_probability(logits)
    logits = widen(logits)
    top, prediction = logits.max(-1)
    if score == "top_logit":
        if torch.compiler.is_exporting():  # ONNX Runtime's maximum can drop NaN; its sum cannot
            top = top + torch.where(logits == logits, 0.0, logits).sum(-1)
        return top, prediction
    if score == "energy":
        return logits.logsumexp(-1), prediction
    rivals = torch.threshold(logits, NO_RIVAL, NO_RIVAL).scatter(-1, prediction.unsqueeze(-1), NO_RIVAL)
    if score == "log_odds":
        return top - rivals.logsumexp(-1), prediction
    from_gaps = _negative_entropy if score == "entropy" else _negative_log_entropy
    return from_gaps(rivals - top.unsqueeze(-1)), prediction


def top_probability(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`score_logits(logits, "msp")`. The class comes from the logits, as probabilities can round to a tie."""
    if logits.dtype is not torch.float32:
        logits = widen(logits)
    prediction, axis = logits.argmax(-1), -1
    differentiated = logits.requires_grad or transformed()
    if logits.is_cpu and not torch.compiler.is_compiling() and logits.size(-1) < _FEW_WAYS:
        logits, axis = logits.movedim(-1, 0), 0  # vectors then run along the rows, which are many
    probabilities = logits.softmax(axis)
    # amax is faster, but would share a tie's gradient among its classes.
    return probabilities.max(axis)[0] if differentiated else probabilities.amax(axis), prediction


def _affine(features: Tensor, weights: Tensor) -> Tensor:
    directions, bias = weights.mT.split_with_sizes([weights.shape[-1] - 1, 1], 1)
    return torch.baddbmm(bias, features, directions)


def _negative_entropy(gaps: Tensor) -> Tensor:
    """Eq. 12 from the rivals' logits minus the top one. No term is a difference of numbers near 1."""
    odds = gaps.exp()
    rest = odds.sum(-1)
    return (odds * gaps).sum(-1) / (1 + rest) - _log1p(rest)


def _negative_log_entropy(gaps: Tensor) -> Tensor:
    """The same sum with the best rival's odds factored out, because those odds are what underflows."""
    lead = -gaps.detach().amax(-1, keepdim=True)  # any shift gives the same value, so it needs no gradient
    odds = (gaps + lead).exp()
    lead, scaled_rest = lead.squeeze(-1), odds.sum(-1)
    # Past this lead, 1 + rest and log1p(rest) / rest are both 1 even in float64. The cap avoids 0 / 0.
    rest = scaled_rest * (-lead.clamp_max(40)).exp()
    return lead - (scaled_rest * (_log1p(rest) / rest) - (odds * gaps).sum(-1) / (1 + rest)).log()


def _log1p(x: Tensor) -> Tensor:
    """ONNX has no log1p, and the exporter's log(1 + x) rounds a small x away. This adds back what is lost."""
    total = 1 + x
    return total.log() + (x - (total - 1)) / total
