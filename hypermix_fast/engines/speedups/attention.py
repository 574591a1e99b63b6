"""Faster bf16 attention on a CPU, for any network that calls torch's own function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MAX_TOKENS = 1024  # Past this, a batch's probabilities would take too much memory.


class UnfusedAttention(TorchFunctionMode):
    """In this context and thread, attention is two matrix products and a softmax.

    oneDNN runs those products in bf16, and they take under half the time of torch's fused kernel.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_attention if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    others = [option for name, option in options.items() if name != "scale"]
    if more or any(isinstance(option, Tensor) or option for option in others) or key.shape[-2] > _MAX_TOKENS:
        return scaled_dot_product_attention(query, key, value, *more, **options)
    # The softmax ignores a shift of all keys. Without their mean, the products are small and round less.
    key = (key - key.mean(-2, keepdim=True)).mul_(options.get("scale") or query.shape[-1] ** -0.5)
    return (query @ key.mT).softmax(-1) @ value
