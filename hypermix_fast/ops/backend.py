"""The choice between an op's torch formula and its Triton kernel."""

from typing import Literal, get_args

from torch import Tensor

from hypermix_fast.errors import check_choice

Backend = Literal["auto", "triton", "torch"]
BACKENDS = get_args(Backend)


def use_triton(backend: Backend, *tensors: Tensor) -> bool:
    check_choice("backend", backend, BACKENDS)
    if backend == "triton":
        raise NotImplementedError("the Triton kernels are not written yet")
    return False
