import re
import subprocess
import sys

import pytest
import torch

from hypermix_fast import ops
from hypermix_fast.common.errors import InputError
from tests.ops.cases import BACKENDS, OPS, needs_gpu

INDEX_ARGUMENTS = [
    ("episode_mixup", 2, "first", 3),
    ("episode_mixup", 3, "second", 3),
    ("score_episodes", 2, "support", 19),
    ("score_episodes", 3, "queries", 19),
]
zeros = torch.zeros


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.aggregate_codes(zeros(2, 3, 4), zeros(2, 5, 1)),
            "with S = 3 as in codes, not [2, 5, 1]",
        ),
        (lambda: ops.aggregate_codes(zeros(3, 4), zeros(2, 3, 1)), "codes must have shape [E, S, C]"),
        (
            lambda: ops.aggregate_codes(zeros(2, 3, 4), zeros(2, 3, 1).long()),
            "labels must be a tensor of torch.float32",
        ),
        (lambda: ops.aggregate_codes(zeros(2, 3, 4), zeros(2, 3, 1, device="meta")), "labels is on meta"),
        (lambda: ops.score_queries(zeros(1, 2, 4), zeros(1, 3, 4)), "[E, N, D+1] with D = 4 as in features"),
        (lambda: ops.score_queries(zeros(1, 2, 4), zeros(1, 3, 5), "energy"), "score must be one of"),
        (lambda: ops.score_logits(zeros(3), "best"), "score must be one of"),
        (lambda: ops.softmax_max(zeros(())), "logits must have shape [..., N]"),
        (lambda: ops.softmax_max([1.0, 2.0]), "logits must be torch tensors, not list"),
        (lambda: ops.softmax_max(zeros(3).numpy()), "logits must be torch tensors, not ndarray"),
        (lambda: ops.softmax_max(zeros(3), backend="cuda"), "backend must be one of"),
        (
            lambda: ops.episode_mixup(zeros(1, 2), zeros(1, 2, 3), *[zeros(1, 4)] * 3),
            "first must be a tensor of torch.int64",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    for _ in range(2):  # a failure is never remembered as a pass
        with pytest.raises(InputError, match=re.escape(message)):
            call()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "place", "argument", "size"), INDEX_ARGUMENTS)
def test_an_index_out_of_range_is_named_on_the_cpu(name, place, argument, size, backend):
    for index in -1, size:
        inputs = OPS[name].inputs("cpu")
        inputs[place].view(-1)[1] = index
        with pytest.raises(InputError, match=f"{argument} holds index {index}, but there are {size} rows"):
            OPS[name].function(*inputs, backend=backend)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the assert ends the process's CUDA context")
@pytest.mark.parametrize("index", [-(2**40), 2**40])
def test_kernels_never_read_at_a_bad_index(index):
    pytest.importorskip("triton")
    from hypermix_fast.kernels import episode_mixup, score_episodes

    x, y, first, second, lam = OPS["episode_mixup"].inputs("cpu")
    outputs = torch.ones(2, 2, 7), torch.ones(2, 2, 3)
    episode_mixup.forward(x, y, first.fill_(index), second.fill_(index), lam, *outputs)
    codes, features, support, queries = OPS["score_episodes"].inputs("cpu")
    results = torch.ones(2, 4), torch.ones(2, 4, dtype=torch.int64)
    score_episodes.forward(
        codes, features, support.fill_(index), queries.fill_(index), "top_logit", False, *results
    )
    assert not any(output.any() for output in (*outputs, *results))


@needs_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["episode_mixup", "score_episodes"])
def test_an_index_out_of_range_asserts_on_the_gpu(name, backend, request):
    script = f"""
import torch
from hypermix_fast import ops
x, bad = torch.zeros(1, 4, 4, device="cuda"), torch.full((1, 4), 4, device="cuda")
inputs = (x, x, bad, bad, x[0, :1]) if {name!r} == "episode_mixup" else (x[0], x[0, :, 1:], bad[None], bad)
ops.{name}(*inputs, backend={backend!r})
torch.cuda.synchronize()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert "device-side assert" in result.stderr
