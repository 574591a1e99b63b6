"""The top softmax probability and its class."""

from typing import Any

import torch
from torch import Tensor

from hypermix_fast.ops.backend import Backend, router
from hypermix_fast.ops.derivatives import Gradients, differentiable, gradient_buffers
from hypermix_fast.ops.fused import launcher, score_buffers
from hypermix_fast.ops.logits import Score, score_logits, top_probability

_route = router(logits="... N>0")
_launch = launcher("softmax_max.forward", "Tensor logits, str score, Tensor(a!) top, Tensor(b!) prediction")
_launch_backward = launcher("softmax_max.backward", "Tensor logits, str score, Tensor grad, Tensor(a!) out")


def softmax_max(logits: Tensor, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """The top softmax probability of each row of logits, and its class.

    Args:
        logits: [..., N]. A logit of -inf is a class that does not exist.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Returns:
        The probability [...] in float32 or wider, and the class [...] in int64.
    """
    # At few-shot sizes the general checks would add a fifth to the common CPU call.
    common = backend == "auto" and type(logits) is Tensor and logits.is_cpu and logits.dtype is torch.float32
    if common and logits.ndim and logits.numel():
        return top_probability(logits)
    return fused_scores(logits, "msp") if _route(backend, logits) == "kernel" else top_probability(logits)


def _forward(ctx: Any, logits: Tensor, score: Score) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
    results = score_buffers(logits, logits.shape[:-1])
    _launch(logits, score, *results)
    return results, []


def _backward(ctx: Any, grad: Tensor, _: None, logits: Tensor, score: Score) -> Gradients:
    grads = gradient_buffers(ctx, logits)
    _launch_backward(logits, score, grad, *grads)
    return grads


fused_scores = differentiable(score_logits, _forward, _backward, tensors=1)
