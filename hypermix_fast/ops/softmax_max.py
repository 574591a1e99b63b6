"""The top softmax probability and its class."""

from torch import Tensor

from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.logits import score_logits

_check = signature(logits="... N>0")


def softmax_max(logits: Tensor, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """logits [..., N] -> (top probability [...] in float32 or wider, prediction [...] in int64)."""
    _check(logits)
    use_triton(backend, logits)
    return score_logits(logits, "msp")
