"""The loss of a whole episode: class weights from the support set, logits, and cross-entropy."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops.aggregate_codes import aggregate_codes
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import has_values, signature
from hypermix_fast.ops.logits import NO_RIVAL, class_logits, normalize_weights
from hypermix_fast.ops.precision import widen
from hypermix_fast.ops.rows import clear_padding

_check = signature(codes="E S D+1", support_labels="E S N>0", features="E Q D", query_labels="E Q L")


def episode_loss(
    codes: Tensor,
    support_labels: Tensor,
    features: Tensor,
    query_labels: Tensor,
    *,
    normalize: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Each query's cross-entropy under the linear classifier that its episode's support set gives.

    This is `aggregate_codes`, `class_logits` and a soft-label cross-entropy in one op. A row of zeros in
    either set of labels is padding, whatever its code or features hold. So is a class with no weight in
    `support_labels`: it is left out of the softmax, and its column of `query_labels` is ignored.

    Args:
        codes: [E, S, D+1], the D weights and then the bias that each of S support samples gives its class.
        support_labels: [E, S, N], each support sample's weight in each of N classes; not negative.
        features: [E, Q, D], the features of Q queries in each of E episodes.
        query_labels: [E, Q, N], their soft labels; not negative. With [E, Q, N+1], the last column is an
            "unknown" class whose logit is always 0.
        normalize: Whether to scale each class's D weights to unit length, as `normalize_weights` does.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        The losses [E, Q], in float32 or wider. A padding query's is 0.
    """
    _check(codes, support_labels, features, query_labels)
    ways = support_labels.shape[2]
    if not ways <= query_labels.shape[2] <= ways + 1:
        raise InputError(
            f"query_labels must have shape [E, Q, N] or [E, Q, N+1] with N = {ways} as in support_labels, "
            f"not {list(query_labels.shape)}"
        )
    use_triton(backend, codes, support_labels, features, query_labels)
    return _formula(codes, support_labels, features, query_labels, normalize)


def _formula(
    codes: Tensor, support_labels: Tensor, features: Tensor, query_labels: Tensor, normalize: bool
) -> Tensor:
    weights = aggregate_codes(widen(codes), support_labels, backend="torch")
    weights = normalize_weights(weights) if normalize else weights
    unknown = query_labels.shape[2] > support_labels.shape[2]
    absent = support_labels.sum(1, keepdim=True) <= 0
    padded = not has_values(absent) or bool(absent.any())
    if padded:
        absent = pad(absent, (0, 1)) if unknown else absent
        query_labels = torch.where(absent, 0, query_labels)
    logits = class_logits(clear_padding(features, query_labels), weights)
    logits = pad(logits, (0, 1)) if unknown else logits
    logits = torch.where(absent, NO_RIVAL, logits) if padded else logits
    return -(query_labels * logits.log_softmax(2)).sum(2)
