"""The choice between an op's torch formula and its Triton kernel."""

import os
import shutil
import warnings
from collections.abc import Callable
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.ops.checks import Description, after_checks

Backend = Literal["auto", "triton", "torch"]
BACKENDS = get_args(Backend)
# "matmul" leaves the matrix product to torch, and may still use kernels for the steps around it.
Route = Literal["kernel", "matmul", "formula"]


def router(rule: Callable[..., bool] | None = None, /, **specs: str) -> Callable[..., Route]:
    """Build `route(backend, *tensors)`, which checks the tensors against `specs` and says what to run.

    `rule` takes their descriptions, and says whether "auto" prefers the kernel. Without one it always does.
    """

    def choose(backend: Backend, *descriptions: Description) -> Route:
        if not use_triton(backend, *descriptions):
            return "formula"
        return "kernel" if backend == "triton" or rule is None or rule(*descriptions) else "matmul"

    return after_checks(specs, choose)


def use_triton(backend: Backend, *tensors: Tensor | Description) -> bool:
    """Whether kernels may run. With "auto" they do on CUDA where they can; "triton" raises if they cannot."""
    device = tensors[0].device
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    check_choice("backend", backend, BACKENDS)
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
        warnings.warn(f"hypermix_fast uses its slower torch formulas: {obstacle}", stacklevel=8)
    return obstacle


def _obstacle(device: torch.device, warn: bool) -> str | None:
    return _remembered_obstacle(device, warn)


# All that torch.compiler.assume_constant_result does. Calling it would import the compiler, which is slow.
_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]
