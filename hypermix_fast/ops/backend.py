"""The choice between an op's torch formula and its Triton kernel."""

import os
import shutil
import warnings
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor

from hypermix_fast.common.errors import InputError, check_choice

Backend = Literal["auto", "triton", "torch"]
BACKENDS = get_args(Backend)


def use_triton(backend: Backend, *tensors: Tensor) -> bool:
    """Whether to run the kernel. "auto" does on CUDA where it can; "triton" does or raises."""
    if backend == "torch" or (backend == "auto" and not tensors[0].is_cuda):
        return False
    check_choice("backend", backend, BACKENDS)
    device = tensors[0].device
    wide = any(tensor.dtype is torch.float64 for tensor in tensors)
    if backend == "auto":
        return not (wide or torch.compiler.is_exporting() or _obstacle(device, True))
    obstacle = "the kernels do not compute in float64" if wide else _obstacle(device, False)
    if obstacle:
        raise InputError(f"backend 'triton' cannot run: {obstacle}")
    return True


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, or None if they can."""
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"{device} is not an NVIDIA GPU (CPU tensors need TRITON_INTERPRET=1)"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than sm 80"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc, or set CC"
    try:
        triton.runtime.driver.active.get_current_target()  # builds a C extension on first use
    except Exception as error:
        return f"Triton could not build its driver ({error})"
    return None


@cache
def _remembered_obstacle(device: torch.device, warn: bool) -> str | None:
    obstacle = triton_obstacle(device)
    if obstacle and warn:
        warnings.warn(f"hypermix_fast uses its slower torch formulas: {obstacle}", stacklevel=5)
    return obstacle


def _obstacle(device: torch.device, warn: bool) -> str | None:
    return _remembered_obstacle(device, warn)


# All that torch.compiler.assume_constant_result does, without the second that importing the compiler takes.
_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]
