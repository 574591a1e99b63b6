"""`pytest bench`. A test is one side of a case: it checks its values, and is then timed."""

import os
from pathlib import Path

import pytest
import torch

from bench.assets import Assets
from bench.timing import Machine, Timer
from hypermix_fast.cli import keep_freed_memory
from hypermix_fast.engines.onnx.cuda import cuda_obstacle, load_libraries


def pytest_addoption(parser):
    add = parser.getgroup("hypermix-fast").addoption
    add("--data", type=Path, help="Real 32 px images, in place of generated ones.")
    add("--model", type=Path, help="A model trained on that data, for the int8 accuracy case.")
    add("--smoke", action="store_true", help="Tiny sizes, and the GPU's cases on the CPU.")
    add("--assets", type=Path, help="Keep generated data and exports in this folder.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: the case is for a GPU")
    config.addinivalue_line("markers", "on(*machines): cpu, gpu or both; the default is cpu")
    keep_freed_memory()  # as the command line does, and for both sides
    if config.getoption("smoke"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("on")
    names = marker.args if marker else ["cpu"]
    params = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in names]
    metafunc.parametrize("machine", params, indirect=True)


@pytest.fixture
def machine(request):
    smoke = request.config.getoption("smoke")
    on_gpu = request.param == "gpu" and not smoke
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
    return Machine(request.param, torch.device("cuda", 0) if on_gpu else torch.device("cpu"), smoke)


@pytest.fixture
def timer(benchmark, record_property, machine):
    return Timer(benchmark, record_property, machine)


@pytest.fixture
def onnx_device(machine):
    """The machine's device, as ONNX Runtime names it. A build without the CUDA provider skips the case."""
    if machine.device.type == "cuda":
        if obstacle := cuda_obstacle():
            pytest.skip(f"ONNX Runtime cannot use CUDA: {obstacle}")
        load_libraries()
    return machine.device.type


@pytest.fixture(scope="session")
def assets(request, tmp_path_factory):
    paths = [request.config.getoption(name) for name in ("assets", "data", "model")]
    folder, data, model = (path and path.absolute() for path in paths)
    return Assets(folder or tmp_path_factory.mktemp("assets"), data, model, request.config.getoption("smoke"))
