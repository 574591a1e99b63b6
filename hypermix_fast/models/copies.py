"""Copies of a caller's module, so that nothing we do changes the original."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Module = TypeVar("Module", bound=nn.Module)


def own_copy(module: Module) -> Module:
    """A deep copy. Unlike `copy.deepcopy`, it accepts computed tensors, such as weight_norm's."""
    values = (value for part in module.modules() for value in vars(part).values())
    computed = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(module, computed)


def eval_view(module: Module) -> Module:
    """A copy in eval mode that needs no gradients. It shares the module's memory, so it costs little."""
    shared: dict[int, Any] = {}
    for part in module.modules():
        for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if is_lazy(value):
                shared[id(value)] = value  # It has no memory until the first forward pass.
            elif isinstance(value, nn.Parameter):
                shared[id(value)] = nn.Parameter(value.detach(), requires_grad=False)
            elif isinstance(value, Tensor):
                shared[id(value)] = value.detach()
    view = copy.deepcopy(module, shared)
    view.eval()
    return view
