"""Running a torch module without changing it, from any thread or process."""

import copy
import os
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

_IMPORTED_IN = os.getpid()


def eval_view(module: Module) -> Module:
    """A copy in eval mode that needs no gradients. It shares the module's memory, so it costs little."""
    shared: dict[int, Any] = {}
    for part in module.modules():
        for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if isinstance(value, nn.Parameter):
                shared[id(value)] = nn.Parameter(value.detach(), requires_grad=False)
            elif isinstance(value, Tensor):
                shared[id(value)] = value.detach()
    view = copy.deepcopy(module, shared)
    view.eval()
    return view


def survive_fork() -> None:
    """In a forked process, use one thread, as a DataLoader's workers do.

    OpenMP's threads are not copied by a fork, and torch would wait for them for ever.
    """
    if os.getpid() != _IMPORTED_IN:
        torch.set_num_threads(1)
