"""What decides speed on a GPU, read from the machine code that Triton makes for one."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.ops import compiler, stub_driver

MAX_SHARED_BYTES = 8 * 1024  # little enough that registers alone decide how many programs fit an SM
MAX_SHARED_BYTES_OF = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # the hardware's


def faults(case, report, sm):
    launches = report["launches"]
    yield "other launches", [launch["name"] for launch in launches] != case.kernels
    yield "torch kernels beside ours", report["torch_ops"]
    yield "recompiles for another number of episodes", report["recompiles"]
    yield "no assert on its indices", case.asserts and not launches[0]["asserts"]
    yield "no vector stores", case.vector_stores and "16" not in launches[0]["stores"]
    for place, launch in enumerate(launches):
        name = launch["name"]
        yield f"{name}: a grid of more than one axis", len(launch["grid"]) != 1
        on_tensor_cores = name in case.tensor_cores
        # Tensor-core tiles are sized for sm 90. Elsewhere they only have to fit.
        yield f"{name}: spills", launch["stack"] and (sm == 90 or not on_tensor_cores)
        yield f"{name}: no registers to spare", launch["registers"] >= 255 and not on_tensor_cores
        limit = MAX_SHARED_BYTES_OF[sm] if on_tensor_cores else MAX_SHARED_BYTES
        yield f"{name}: shared memory", launch["shared"] > limit
        yield f"{name}: the wrong kind of cores", bool(launch["tensor_cores"]) != on_tensor_cores
        yield f"{name}: no asynchronous copies", name in case.prefetches and not launch["async_copies"]
        yield f"{name}: scratch in global memory", launch["scratch"]
        yield f"{name}: rounds to TF32", launch["rounds_to_tf32"]
        yield f"{name}: atomics", launch["atomics"]
        yield f"{name}: no vector loads", place < case.vectors and "16" not in launch["loads"]


def without_interpreter(request, script, *arguments):
    """What a script prints as JSON, in a process that compiles its kernels."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    paths = [str(request.config.rootpath), *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, script.__file__, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("sm", MAX_SHARED_BYTES_OF)
def test_machine_code(sm, request):
    reports = without_interpreter(request, compiler, sm)
    cases = {name: case for name, case in compiler.CASES.items() if sm in case.versions}
    found = [
        f"{name}: {fault}"
        for name, case in cases.items()
        for fault, bad in faults(case, reports[name], sm)
        if bad
    ]
    assert not found


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests go through the real driver")
def test_a_remembered_launch_gives_the_driver_what_tritons_own_would(request, tmp_path):
    for name, found in without_interpreter(request, stub_driver, tmp_path).items():
        assert found["remembered"] == found["dispatched"] != [], name
        assert found["dispatches"] == [len(found["dispatched"]), 0], name
