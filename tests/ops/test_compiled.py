"""What decides speed on a GPU, read from the machine code that Triton makes for one."""

import json
import os
import subprocess
import sys

import pytest

from tests.ops import compiler

MAX_SHARED_BYTES = 8 * 1024  # little enough that registers alone decide how many programs fit an SM


def faults(case, report):
    launches = report["launches"]
    yield "other launches", [launch["name"] for launch in launches] != case.kernels
    yield "torch kernels beside ours", report["torch_ops"]
    yield "recompiles for another number of episodes", report["recompiles"]
    yield "no assert on its indices", case.asserts and not launches[0]["asserts"]
    yield "no vector stores", case.vector_stores and "16" not in launches[0]["stores"]
    for place, launch in enumerate(launches):
        name = launch["name"]
        yield f"{name}: a grid of more than one axis", len(launch["grid"]) != 1
        yield f"{name}: spills", launch["stack"]
        yield f"{name}: no registers to spare", launch["registers"] >= 255
        yield f"{name}: shared memory", launch["shared"] > MAX_SHARED_BYTES
        yield f"{name}: scratch in global memory", launch["scratch"]
        yield f"{name}: TF32", launch["tf32"]
        yield f"{name}: atomics", launch["atomics"]
        yield f"{name}: no vector loads", place < case.vectors and "16" not in launch["loads"]


@pytest.mark.parametrize("sm", compiler.VERSIONS)
def test_machine_code(sm, request):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    paths = [str(request.config.rootpath), *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, compiler.__file__, str(sm)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout)
    cases = {name: case for name, case in compiler.CASES.items() if sm in case.versions}
    found = [
        f"{name}: {fault}"
        for name, case in cases.items()
        for fault, bad in faults(case, reports[name])
        if bad
    ]
    assert not found, json.dumps(reports)
