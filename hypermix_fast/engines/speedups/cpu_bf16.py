"""Faster bf16 linear layers and attention on a CPU, for any network that calls torch's own functions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MAX_TOKENS = 1024  # Past this, a batch's attention probabilities would take too much memory.
_TYPICAL_ROWS = 2048


class CpuKernels(TorchFunctionMode):
    """A context that reroutes those two functions. It affects only the threads that enter it."""

    def __init__(self, module: nn.Module) -> None:
        """Lay out the weights of the module's linear layers once, as oneDNN would on every call."""
        self._packed: dict[Tensor, Tensor] = {}
        with suppress(AttributeError, RuntimeError):  # This torch, or this CPU, may lack the kernels.
            for part in module.modules():
                if isinstance(part, nn.Linear):
                    self._packed[part.weight] = torch.ops.mkldnn._reorder_linear_weight(
                        part.weight, _TYPICAL_ROWS
                    )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and len(args) == 3 and (packed := self._packed.get(args[1])) is not None:
            return torch.ops.mkldnn._linear_pointwise(args[0], packed, args[2], "none", [], "")
        return (_attention if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """Two matrix products and a softmax take under half the time of torch's fused kernel in bf16."""
    others = [option for name, option in options.items() if name != "scale"]
    if more or any(isinstance(option, Tensor) or option for option in others) or key.shape[-2] > _MAX_TOKENS:
        return scaled_dot_product_attention(query, key, value, *more, **options)
    # The softmax ignores a shift of all keys. Without their mean, the products are small and round less.
    key = (key - key.mean(-2, keepdim=True)).mul_(options.get("scale") or query.shape[-1] ** -0.5)
    return (query @ key.mT).softmax(-1) @ value
