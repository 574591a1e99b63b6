"""The loss of a whole episode: class weights from the support set, logits, and cross-entropy."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops import rules
from hypermix_fast.ops.aggregate_codes import aggregate_codes
from hypermix_fast.ops.backend import Backend, router
from hypermix_fast.ops.checks import known_positive
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher
from hypermix_fast.ops.logits import NO_RIVAL, class_logits, weight_norms
from hypermix_fast.ops.precision import in_full_precision, widen
from hypermix_fast.ops.rows import clear_padding

_route = router(
    rules.episode_loss, codes="E S D+1", support_labels="E S N>0", features="E Q D", query_labels="E Q L"
)
_INPUTS = "Tensor codes, Tensor support_labels, Tensor features"
_launch = launcher(
    "episode_loss.forward",
    f"{_INPUTS}, Tensor query_labels, bool normalize, "
    "Tensor(a!) losses, Tensor(b!) classes, Tensor(c!)? saved, Tensor(d!)? label_slopes",
)
_launch_backward = launcher(
    "episode_loss.backward",
    f"Tensor grad, {_INPUTS}, bool normalize, Tensor classes, Tensor saved, Tensor? label_slopes, "
    "Tensor(a!)? grad_codes, Tensor(b!)? grad_support_labels, Tensor(c!)? grad_features, "
    "Tensor(d!)? grad_query_labels",
)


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
    route = _route(backend, codes, support_labels, features, query_labels)
    ways = support_labels.shape[2]
    if not ways <= query_labels.shape[2] <= ways + 1:
        raise InputError(
            f"query_labels must have shape [E, Q, N] or [E, Q, N+1] with N = {ways} as in support_labels, "
            f"not {list(query_labels.shape)}"
        )
    inputs = codes, support_labels, features, query_labels, bool(normalize)
    if route == "kernel" and features.shape[1]:  # with no queries, nothing would write the norms
        return _fused(*inputs)
    return _formula(*inputs, "auto" if route == "matmul" else "torch")


def _formula(
    codes: Tensor,
    support_labels: Tensor,
    features: Tensor,
    query_labels: Tensor,
    normalize: bool,
    backend: Backend = "torch",
) -> Tensor:
    weights = aggregate_codes(widen(codes), support_labels, backend=backend)
    unknown = query_labels.shape[2] > support_labels.shape[2]
    totals = support_labels.sum(1, True)
    absent = None if known_positive(totals) else pad(totals <= 0, (0, int(unknown)))
    if absent is not None:
        query_labels = torch.where(absent, 0, query_labels)
    logits_of = _unit_logits if normalize else class_logits
    logits = in_full_precision(logits_of, clear_padding(features, query_labels), weights)
    logits = pad(logits, (0, 1)) if unknown else logits
    if absent is not None:
        logits = torch.where(absent, NO_RIVAL, logits)
    return -(query_labels * logits.log_softmax(2)).sum(2)


def _unit_logits(features: Tensor, weights: Tensor) -> Tensor:
    """Dividing the logits by the norms is less work than dividing the weights."""
    directions, bias = weights.split_with_sizes([features.shape[2], 1], 2)
    return torch.addcdiv(bias.mT, torch.bmm(features, directions.mT), weight_norms(directions).mT)


def _forward(
    ctx: Any, codes: Tensor, support_labels: Tensor, features: Tensor, query_labels: Tensor, normalize: bool
) -> tuple[Tensor, list[Tensor | None]]:
    (episodes, queries, width), ways = features.shape, support_labels.shape[2]
    losses = codes.new_empty(episodes, queries, dtype=torch.float32)
    # Each class's D+1 weights and two more numbers, in rows that are aligned for vector loads.
    classes = losses.new_empty(episodes, ways, (width + 18) // 16 * 16)
    saved = None if ctx is None else losses.new_empty(episodes, 2, queries, ways)
    label_slopes = (
        losses.new_empty(query_labels.shape) if ctx is not None and ctx.needs_input_grad[3] else None
    )
    _launch(codes, support_labels, features, query_labels, normalize, losses, classes, saved, label_slopes)
    return losses, [classes, saved, label_slopes]


def _backward(ctx: Any, grad: Tensor, *args: Any) -> Gradients:
    codes, support_labels, features, query_labels, *saved, normalize = args
    grads = gradient_buffers(ctx, codes, support_labels, features, query_labels)
    _launch_backward(grad, codes, support_labels, features, normalize, *saved, *grads)
    return grads


_fused = differentiable(_formula, _forward, _backward, tensors=4)
