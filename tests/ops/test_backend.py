import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from hypermix_fast.common.errors import InputError
from hypermix_fast.kernels.launch import launch
from hypermix_fast.kernels.plans import plan
from hypermix_fast.ops import backend, softmax_max
from tests.ops.cases import OPS, as_tuple, differentiate

ON_A_GPU = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.float32)


@pytest.fixture
def gpu(monkeypatch):
    """A machine on which the kernels can run, for a test to break."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    monkeypatch.setenv("CC", sys.executable)
    backend._remembered_obstacle.cache_clear()
    yield monkeypatch
    backend._remembered_obstacle.cache_clear()


def test_auto_takes_the_kernel_on_a_gpu_except_for_float64_and_export(gpu):
    assert backend.use_triton("auto", ON_A_GPU)
    assert not backend.use_triton("torch", ON_A_GPU)
    assert not backend.use_triton("auto", torch.zeros(1))
    assert not backend.use_triton("auto", ON_A_GPU, torch.zeros(1, dtype=torch.float64))
    gpu.setattr(torch.compiler, "is_exporting", lambda: True)
    assert not backend.use_triton("auto", ON_A_GPU)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda gpu: gpu.setenv("CC", "no-such-compiler"), "C compiler"),
        (
            lambda gpu: gpu.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)),
            "older than sm 80",
        ),
        (lambda gpu: gpu.setitem(sys.modules, "triton", None), "not installed"),
        (
            lambda gpu: gpu.setattr(
                triton.runtime.driver.active.get_current_target, "side_effect", OSError("no Python.h")
            ),
            "Python.h",
        ),
    ],
)
def test_without_kernels_auto_says_so_once_and_triton_raises(gpu, spoil, reason):
    spoil(gpu)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert not any(backend.use_triton("auto", ON_A_GPU) for _ in range(3))
    assert len(caught) == 1
    with pytest.raises(InputError, match=reason):
        backend.use_triton("triton", ON_A_GPU)


def test_triton_refuses_cpu_tensors_outside_the_interpreter(gpu):
    gpu.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="TRITON_INTERPRET=1"):
        softmax_max(torch.zeros(3), backend="triton")


def test_triton_refuses_float64(device):
    with pytest.raises(InputError, match="float64"):
        softmax_max(torch.zeros(3, dtype=torch.float64, device=device), backend="triton")


def test_a_kernel_is_launched_under_its_tensors_device():
    calls = mock.MagicMock()
    calls.kernel.return_value = None
    (step,), _ = plan(lambda: [launch({(7,): calls.kernel}, 7)], torch.device("cuda", 1))
    with mock.patch.object(torch.cuda, "device", calls.device):
        step.start([], [])
    assert [name for name, *_ in calls.mock_calls] == [
        "device",
        "device().__enter__",
        "kernel",
        "device().__exit__",
    ]
    calls.device.assert_called_once_with(1)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_the_formulas_never_read_a_value_on_the_host(op):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    outputs = as_tuple(op.function(*op.inputs("meta"), backend="torch"))
    assert [out.shape for out in outputs] == [
        out.shape for out in differentiate(op.oracle, op.inputs("cpu"), ())[0]
    ]


def test_the_formulas_load_neither_triton_nor_the_compiler(request):
    script = """
import sys, torch
from hypermix_fast import ops
ops.softmax_max(torch.zeros(3))
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)
