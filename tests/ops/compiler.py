"""Compile kernels for real GPUs without having one, and describe the machine code.

Ops are called on meta tensors, so the real launchers and Triton's own specialisation decide what is
compiled, and reading a value on the host raises. It needs a process without TRITON_INTERPRET:

    PYTHONPATH=. python tests/ops/compiler.py 90 [CASE...]

prints JSON for sm 90. To check a new op, add one entry to `CASES`; test_compiled.py does the rest.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hypermix_fast import ops

VERSIONS = (80, 90, 100)
EPISODES = 100_000


@dataclass
class Case:
    """`run(episodes)` calls an op with backend="triton" on meta tensors."""

    run: Callable[[int], object]
    kernels: list[str]  # every launch, in order
    vectors: int = 0  # how many of them, from the first, must have 16-byte loads
    versions: tuple[int, ...] = (90,)
    asserts: bool = False  # whether the first checks its indices on the device
    vector_stores: bool = False  # whether the first must have 16-byte stores
    tensor_cores: tuple[str, ...] = ()  # the kernels that must use them; no other may
    prefetches: tuple[str, ...] = ()  # the kernels that must copy their tiles asynchronously
    episodes: int = EPISODES


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int64)


def both_ways(op, *inputs, constant=(), **options):
    floats = [x for place, x in enumerate(inputs) if x.is_floating_point() and place not in constant]
    sources = [x.requires_grad_() for x in floats]
    outputs = op(*inputs, backend="triton", **options)
    outputs = [out for out in (outputs if isinstance(outputs, tuple) else [outputs]) if out.requires_grad]
    torch.autograd.grad(outputs, sources, [torch.empty_like(out) for out in outputs])


def mixup(episodes, pool=25, row=(3, 224, 224), ways=5, dtype=torch.float32, order=(2, 3, 4)):
    x = empty(episodes, pool, *row, dtype=dtype).permute(0, 1, *order)
    pairs = indices(episodes, pool), indices(episodes, pool), empty(episodes, pool)
    both_ways(ops.episode_mixup, x, empty(episodes, pool, ways), *pairs)


def aggregate(
    episodes, samples=25, width=641, ways=5, dtype=torch.float32, labels=torch.float32, constant=()
):
    inputs = empty(episodes, samples, width, dtype=dtype), empty(episodes, samples, ways, dtype=labels)
    both_ways(ops.aggregate_codes, *inputs, constant=constant)


def finish(episodes):
    """What "auto" launches after torch's product."""
    from hypermix_fast.kernels import aggregate_codes

    inputs = empty(episodes, 500, 769), empty(episodes, 500, 100)
    aggregate_codes.finish(*inputs, empty(episodes, 100, 769), empty(episodes, 100))


def loss(episodes, ways=5, count=20, width=640, dtype=torch.float32, options=False):
    """`options` adds normalising, the unknown class and gradients for the labels."""
    support = empty(episodes, 5 * ways, width + 1, dtype=dtype), empty(episodes, 5 * ways, ways)
    asked = empty(episodes, count, width, dtype=dtype), empty(episodes, count, ways + options)
    both_ways(ops.episode_loss, *support, *asked, normalize=options, constant=() if options else (1, 3))


def softmax(episodes, ways=5, dtype=torch.float32):
    both_ways(ops.softmax_max, empty(episodes, 20, ways, dtype=dtype))


def queries(episodes, score="msp", count=20, width=640, ways=5, dtype=torch.float32, grad=True):
    inputs = empty(episodes, count, width, dtype=dtype), empty(episodes, ways, width + 1, dtype=dtype)
    if grad:
        both_ways(ops.score_queries, *inputs, score=score)
    else:
        ops.score_queries(*inputs, score, backend="triton")


def gathered(episodes, score="top_logit", shape=(5, 5, 20), width=640, pad=0, dtype=torch.float32):
    tables = empty(12_000, width + 1 + pad, dtype=dtype)[:, : width + 1], empty(12_000, width, dtype=dtype)
    support, asked = indices(episodes, *shape[:2]), indices(episodes, shape[2])
    ops.score_episodes(*tables, support, asked, score, normalize=score == "top_logit", backend="triton")


def augmented(rows, size=32, pairs=(), dtype=torch.float32, reflect=False):
    images, lam = empty(12_000 + rows, size, size, 3, dtype=torch.uint8), empty(rows) if pairs else None
    inputs = images, indices(rows, *pairs), empty(rows, *pairs, 7), empty(3), empty(3)
    ops.augment_images(*inputs, lam=lam, reflect=reflect, dtype=dtype, backend="triton")


BF16, FP16 = torch.bfloat16, torch.float16
MIXUP = [f"episode_mixup_{name}" for name in ("forward", "grad_rows", "grad_rows", "grad_lam")]
AGGREGATE = [f"aggregate_codes_{name}" for name in ("forward", "backward")]
SOFTMAX = ["softmax_max_forward", "softmax_max_backward"]
QUERIES = ["score_queries_forward", "score_queries_backward"]
GATHERED = ["score_episodes_forward"]
LOSS = [AGGREGATE[0], "episode_loss_forward", "episode_loss_grad_queries", AGGREGATE[1]]
ALIGN, WEIGHTS = "score_queries_align", "score_episodes_weights"
SHARED_OUT = ["score_queries_logits", SOFTMAX[0]]
AUGMENTED = ["augment_images_forward"]

CASES = {
    "mixup": Case(mixup, MIXUP, 2, VERSIONS, asserts=True),
    "mixup bf16 features": Case(partial(mixup, row=(640,), order=(2,), dtype=BF16), MIXUP, 2),
    "mixup channels-last": Case(partial(mixup, row=(32, 32, 3), order=(4, 2, 3), dtype=FP16), MIXUP),
    "mixup ones": Case(partial(mixup, pool=1, row=(1, 1, 1), ways=1), MIXUP),
    "aggregate": Case(aggregate, AGGREGATE, 0, VERSIONS),
    "aggregate bf16 aligned": Case(partial(aggregate, width=640, dtype=BF16), AGGREGATE, 2),
    "aggregate ones": Case(partial(aggregate, samples=1, width=1, ways=1, dtype=FP16), AGGREGATE),
    "softmax": Case(softmax, SOFTMAX, 0, VERSIONS),
    "softmax bf16 aligned": Case(partial(softmax, ways=64, dtype=BF16), SOFTMAX, 2),
    "softmax fp16 1000 ways": Case(partial(softmax, ways=1000, dtype=FP16), SOFTMAX),
    "softmax ones": Case(partial(softmax, ways=1), SOFTMAX),
    "queries": Case(queries, QUERIES, 2, VERSIONS),
    "queries odd": Case(partial(queries, score="log_odds", width=333, ways=7, grad=False), QUERIES[:1]),
    "queries ones": Case(
        partial(queries, score="log_odds", count=1, width=1, ways=1, dtype=FP16), QUERIES, episodes=4
    ),
    "episodes": Case(gathered, GATHERED, 1, VERSIONS, asserts=True),
    "episodes bf16 padded": Case(partial(gathered, score="msp", pad=15, dtype=BF16), GATHERED, 1),
    "episodes odd": Case(partial(gathered, score="log_odds", shape=(23, 50, 77), width=333), GATHERED),
    "episodes ones": Case(partial(gathered, shape=(1, 1, 1), width=1, dtype=FP16), GATHERED),
    "augment": Case(augmented, AUGMENTED, 0, VERSIONS, asserts=True, vector_stores=True),
    "augment bf16 pairs": Case(
        partial(augmented, size=84, pairs=(2,), dtype=BF16, reflect=True), AUGMENTED, vector_stores=True
    ),
    "augment ones": Case(partial(augmented, size=1, dtype=FP16), AUGMENTED),
    "mixup small": Case(partial(mixup, row=(3, 32, 32)), MIXUP, 2, episodes=4),
    "aggregate after bmm": Case(finish, AGGREGATE[:1]),
    "aggregate small": Case(aggregate, AGGREGATE, episodes=4),
    "augment small": Case(augmented, AUGMENTED, episodes=64),
    "loss": Case(loss, LOSS, 0, VERSIONS),
    "loss ones": Case(partial(loss, ways=1, count=1, width=1, options=True), LOSS, episodes=4),
    "loss bf16 options": Case(partial(loss, dtype=BF16, options=True), LOSS, episodes=4),
}


def on_tensor_cores(run, kernels, episodes=EPISODES, versions=(90,), prefetches=None, **sizes):
    products = tuple({*kernels} - {ALIGN, WEIGHTS, *SOFTMAX})
    needs = {"tensor_cores": products, "prefetches": products if prefetches is None else prefetches}
    return Case(partial(run, **sizes), kernels, 0, versions, episodes=episodes, **needs)


WIDE = {"count": 400, "width": 768}
ALIGNED = [ALIGN, *SHARED_OUT, SOFTMAX[1], ALIGN, QUERIES[1]]
CASES |= {
    "queries bf16": on_tensor_cores(queries, QUERIES[:1], versions=VERSIONS, dtype=BF16, grad=False),
    "queries 20 ways": on_tensor_cores(
        queries, [ALIGN, QUERIES[0]], ways=20, count=100, width=384, grad=False
    ),
    "queries 32 ways": on_tensor_cores(queries, [ALIGN, QUERIES[0], ALIGN, QUERIES[1]], ways=32, **WIDE),
    "queries bf16 100 ways": on_tensor_cores(queries, ALIGNED, ways=100, dtype=BF16, **WIDE),
    # This tile needs the most shared memory, of which sm 86 has the least.
    "queries 1000 ways": on_tensor_cores(
        queries, [ALIGN, *SHARED_OUT], 1, (86, 90, 100), ways=1000, grad=False, **WIDE
    ),
    # Rows of 769 half-precision codes cannot be copied asynchronously, which takes 4 bytes at least.
    "aggregate bf16 100 ways": on_tensor_cores(
        aggregate,
        AGGREGATE,
        prefetches=(),
        samples=500,
        width=769,
        ways=100,
        dtype=BF16,
        labels=BF16,
        constant=[1],
    ),
    "episodes bf16 1000 ways": on_tensor_cores(
        gathered, [WEIGHTS, *SHARED_OUT], 1, shape=(1000, 5, 400), width=768, dtype=BF16
    ),
    "loss bf16 100 ways": on_tensor_cores(loss, LOSS, ways=100, dtype=BF16, **WIDE),
    "loss 33 ways ones": on_tensor_cores(loss, LOSS, 4, prefetches=(), ways=33, count=1, width=1, dtype=FP16),
    "loss 100 ways options": on_tensor_cores(loss, LOSS, ways=100, options=True, **WIDE),
}


class TorchWork(TorchDispatchMode):
    """Records the torch ops that would be kernels of their own: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def accesses(kind, ptx):
    """How many loads or stores of global memory there are of each width, in bytes."""
    found = re.findall(kind + r"\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return Counter(int(count or 1) * int(bits) // 8 for count, bits in found)


def describe(compiled, grid):
    import triton

    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(tool, capture_output=True, text=True, check=True).stdout
    return {
        "name": compiled.name,
        "grid": grid,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "scratch": compiled.metadata.global_scratch_size,
        "loads": accesses("ld", ptx),
        "stores": accesses("st", ptx),
        "shuffles": ptx.count("shfl.sync"),
        "tensor_cores": len(re.findall(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)", ptx)),
        "async_copies": len(re.findall(r"cp\.async\.c[ag]", ptx)),
        # One TF32 product in place of three would lose 13 bits.
        "rounds_to_tf32": bool(re.search(r"inputPrecision = tf32 : tensor<\S+xf32>", compiled.asm["ttir"])),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "asserts": "__assertfail" in ptx,
    }


def record_launches(sm, run):
    """Call `run`, and return (compiled kernel, grid) for each launch that it asks for."""
    import triton
    from triton.backends.compiler import GPUTarget

    launches = []
    real_run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **settings):
        launches.append((real_run(kernel, *args, grid=grid, warmup=True, **settings), grid))

    driver = mock.Mock()
    driver.get_current_device.return_value = sm  # Triton keeps one cache a device
    driver.get_current_target.return_value = GPUTarget("cuda", sm, 32)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("hypermix_fast.ops.backend.triton_obstacle", return_value=None),
    ):
        run()
    return launches


def report(sm, case):
    with TorchWork() as work:
        launches = record_launches(sm, partial(case.run, case.episodes))
    # Triton compiles apart for 1 and for multiples of 16. Launch settings differ for small and large batches.
    counts = (70_001, 2**16) if case.episodes == EPISODES else (1, 3, 16)
    others = [launch for count in counts for launch in record_launches(sm, partial(case.run, count))]
    return {
        "launches": [describe(*launch) for launch in launches],
        "torch_ops": work.names,
        "recompiles": len({code.hash for code, _ in others} - {code.hash for code, _ in launches}),
    }


if __name__ == "__main__":
    version = int(sys.argv[1])
    names = sys.argv[2:] or [name for name, case in CASES.items() if version in case.versions]
    print(json.dumps({name: report(version, CASES[name]) for name in names}, indent=1))
