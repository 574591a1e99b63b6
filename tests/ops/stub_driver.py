"""Run Triton's real compiler and launcher on CPU tensors, against a CUDA driver that only records launches.

It needs a C compiler and a process without TRITON_INTERPRET:

    PYTHONPATH=. python tests/ops/stub_driver.py FOLDER

prints, as JSON, what the driver got from Triton's dispatch and from our remembered launches.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from tests.ops.cases import OPS, differentiate

_SOURCE = r"""
#include <stdint.h>
typedef struct { unsigned grid[3], block[3], shared; void *stream; } Config;
void (*record)(Config *, void *, void **);
static intptr_t functions;
int cuLaunchKernelEx(Config *config, void *function, void **args, void **extra) {
    if (record) record(config, function, args);
    return 0;
}
int cuModuleGetFunction(void **out, void *module, char *name) { *out = (void *)++functions; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuPointerGetAttribute(uint64_t *value, int kind, uint64_t pointer) { *value = pointer; return 0; }
int cuDeviceGetAttribute(int *value, int kind, int device) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int kind, void *function) { *value = 1024; return 0; }
"""
_RECORD = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint * 10), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def install(folder):
    """Build the stub, and make it Triton's driver. Functions that `_SOURCE` lacks just report success."""
    import triton
    from triton.backends.nvidia import driver

    sources = "".join(Path(driver.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    names = {name + version for name in re.findall(r"\bcu[A-Z]\w+", sources) for version in ("", "_v2")}
    others = "".join(
        f"int {name}() {{ return 0; }}\n" for name in sorted(names) if f" {name}(" not in _SOURCE
    )
    library = Path(folder, "libcuda.so.1")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=_SOURCE + others, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    stub = ctypes.CDLL(str(library))
    active = driver.CudaDriver()
    active.get_current_device, active.get_device_capability = lambda: 0, lambda device: (9, 0)
    active.get_current_stream = lambda device: 77
    triton.runtime.driver.set_active(active)
    mock.patch("hypermix_fast.ops.backend.triton_obstacle", return_value=None).start()
    return stub


class Recorder:
    """Notes each launch's grid, block, shared memory, stream, kernel and argument values."""

    def __init__(self, stub):
        import triton

        self.launches, self.dispatches, self.widths = [], 0, {}
        self.callback = _RECORD(self.record)
        ctypes.c_void_p.in_dll(stub, "record").value = ctypes.cast(self.callback, ctypes.c_void_p).value
        dispatch = triton.JITFunction.run

        def counted(kernel, *args, grid, warmup, **settings):
            compiled = dispatch(kernel, *args, grid=grid, warmup=True, **settings)
            compiled._init_handles()
            entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
            self.widths[compiled.function] = [
                int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", entry)
            ]
            self.dispatches += 1
            return dispatch(kernel, *args, grid=grid, warmup=False, **settings)

        mock.patch.object(triton.JITFunction, "run", counted).start()

    def record(self, config, function, args):
        values = [
            ctypes.string_at(args[place], width).hex() for place, width in enumerate(self.widths[function])
        ]
        self.launches.append([*config[0][:7], config[0][8], function, *values])

    def take(self):
        taken, self.launches, self.dispatches = (self.launches, self.dispatches), [], 0
        return taken


def compare(recorder, op, sizes, shift):
    """Launch on one set of tensors and then on another, with remembered plans and then with none."""
    from hypermix_fast.kernels.plans import plan

    def inputs():
        drawn = op.inputs("cpu", **sizes)
        return [x.new_empty(x.numel() + shift)[shift:].view(x.shape).copy_(x) for x in drawn]

    first, second, arena = inputs(), inputs(), torch.empty(1 << 20)

    def run(tensors, start):
        """Buffers come from one arena, so that two runs can have the same addresses."""
        new_empty = torch.Tensor.new_empty

        def allocate(like, *shape, **options):
            nonlocal start
            buffer = new_empty(like, *shape, **options)
            if buffer.is_meta:
                return buffer
            start += 1 << 14
            return buffer.set_(arena.untyped_storage(), 4 * start // buffer.itemsize, buffer.shape)

        with mock.patch.object(torch.Tensor, "new_empty", allocate):
            function, wanted = partial(op.function, backend="triton"), None if op.differentiable else ()
            differentiate(function, tensors, wanted, upstream=lambda out: out.new_empty(out.shape))
        return recorder.take()

    _, at_first = run(first, 0)
    remembered, later = run(second, 1 << 19)
    with mock.patch("hypermix_fast.kernels.plans.plan", plan.__wrapped__):
        dispatched, _ = run(second, 1 << 19)
    return {"remembered": remembered, "dispatched": dispatched, "dispatches": [at_first, later]}


if __name__ == "__main__":
    recorder = Recorder(install(sys.argv[1]))
    cases = [(name, {}, 0) for name in OPS]
    # Tensors of the same shapes that are not aligned need other kernels, and many ways need scratch buffers.
    cases += [("softmax_max", {}, 1), ("score_episodes", {"ways": 33}, 0)]
    found = {str(case): compare(recorder, OPS[case[0]], *case[1:]) for case in cases}
    print(json.dumps(found))
