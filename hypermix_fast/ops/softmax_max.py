"""The top softmax probability and its class."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.fused import gradient_buffers, launcher, needs_grad, score_buffers
from hypermix_fast.ops.logits import top_probability

_check = signature(logits="... N>0")
_forward = launcher("softmax_max.forward", "Tensor logits, Tensor(a!) top, Tensor(b!) prediction")
_backward = launcher("softmax_max.backward", "Tensor logits, Tensor grad, Tensor(a!) out")


def softmax_max(logits: Tensor, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """logits [..., N] -> (top probability [...] in float32 or wider, prediction [...] in int64)."""
    # At few-shot sizes the general checks would add a fifth to the common CPU call.
    common = backend == "auto" and type(logits) is Tensor and logits.is_cpu and logits.dtype is torch.float32
    if common and logits.ndim and logits.numel():
        return top_probability(logits)
    _check(logits)
    if not use_triton(backend, logits):
        return top_probability(logits)
    return _Fused.apply(logits) if needs_grad(logits) else _fused(logits)


def _fused(logits: Tensor) -> tuple[Tensor, Tensor]:
    results = score_buffers(logits, logits.shape[:-1])
    _forward(logits, *results)
    return results


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # or autograd launches a kernel to fill the prediction's with zeros
        ctx.save_for_backward(logits)
        return _fused(logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Tensor | None:
        if grad is None:
            return None
        (logits,) = ctx.saved_tensors
        (out,) = gradient_buffers(ctx, logits)
        _backward(logits, grad, out)
        return out
