"""`backend="auto"` picks what was fastest on an H100, and what it picks instead of a kernel is right."""

from importlib import import_module
from unittest import mock

import pytest
import torch

from hypermix_fast.kernels import plans
from hypermix_fast.ops import backend, checks
from tests.ops.cases import OPS, SCORES, assert_matches, differentiate
from tests.ops.compiler import TorchWork
from tests.ops.test_derivatives import check, gradient_penalty

FP32, BF16 = torch.float32, torch.bfloat16
# Microseconds in a CUDA graph at commit c39e9a2, with 5 shots. Each op has (kernel on ordinary cores, eager
# torch). The last column is a trial of score_queries on tensor cores, with aligned weights.
COLUMNS = "aggregate_codes", "score_queries", "score_episodes", "softmax_max"
MEASURED = [
    ((4096, 5, 20, 640), FP32, (117, 284), (124, 205), (190, 773), (4, 9), 188),
    ((1024, 5, 150, 640), FP32, (33, 81), (190, 270), (218, 611), (7, 14), 159),
    ((512, 20, 100, 384), FP32, (65, 71), (133, 79), (192, 259), (8, 19), 45),
    ((64, 100, 400, 768), FP32, (273, 206), (534, 170), (648, 396), (10, 25), 103),
    ((1, 1000, 4096, 768), FP32, (644, 239), (814, 164), (1440, 205), (9, 18), 246),
    ((4096, 5, 20, 640), BF16, (102, 305), (95, 153), (186, 580), (4, 8), 52),
    ((1024, 5, 150, 640), BF16, (28, 133), (146, 218), (212, 419), (7, 13), 70),
    ((512, 20, 100, 384), BF16, (75, 66), (103, 82), (156, 235), (8, 18), 20),
    ((64, 100, 400, 768), BF16, (324, 102), (374, 97), (623, 270), (10, 23), 27),
    ((1, 1000, 4096, 768), BF16, (640, 116), (833, 87), (1363, 122), (9, 17), 47),
]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Let "auto" choose kernels for any device, and keep those choices from other tests."""
    monkeypatch.setattr(backend, "use_triton", lambda name, *tensors: name != "torch")
    checks._remembered.cache_clear()
    yield
    checks._remembered.cache_clear()


def what_auto_runs(name, shape, dtype):
    """What computes the op's matrix product."""
    episodes, ways, queries, width = shape
    sizes = {"episodes": episodes, "ways": ways, "queries": queries, "width": width, "samples": 5 * ways}
    sizes |= {"images": 12_000, "shots": 5}
    with torch.device("meta"):
        inputs = OPS[name].inputs("meta", dtype, **{axis: sizes[axis] for axis in OPS[name].sizes})
    tiles = []
    with (
        mock.patch.object(plans._Step, "_dispatch", lambda step, *_: tiles.append(step.launch.settings)),
        TorchWork() as work,
    ):
        plans.plan.cache_clear()
        OPS[name].function(*inputs)
    plans.plan.cache_clear()
    if any("bmm" in op for op in work.names):
        return "torch"
    assert tiles and not work.names
    sides = [tile.get("TERMS", tile.get("WAYS", 0)) for tile in tiles if "COLUMNS" in tile]
    return "tensor cores" if max(sides, default=0) >= 16 else "ordinary cores"


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("row", MEASURED, ids=lambda row: f"{row[0]} {row[1]}")
def test_auto_picks_the_measured_winner(name, row, as_on_a_gpu):
    shape, dtype, *times, trial = row
    ordinary, eager = times[COLUMNS.index(name)]
    # In float32 the trial needs aligned weights, and at 5 ways it was slower than ordinary cores without.
    trial_wins = trial < min(times[1]) and (dtype is BF16 or shape[1] > 5)
    if name == "score_queries" and trial_wins:
        expected = "tensor cores"
    elif ordinary < eager:
        expected = "ordinary cores"
    elif name == "score_episodes":  # it scores with the same product
        expected = "tensor cores" if trial_wins else "torch"
    else:  # torch's product keeps float32 accuracy only on float32, and the other dtypes would need a copy
        expected = "torch" if dtype is FP32 else "tensor cores"
    assert what_auto_runs(name, shape, dtype) == expected


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "expected"),
    [
        *((name, (4, 5, 20, 640), FP32, "ordinary cores") for name in (*COLUMNS, "episode_loss")),
        ("episode_loss", (64, 100, 400, 768), FP32, "torch"),
        ("episode_loss", (64, 100, 400, 768), BF16, "tensor cores"),
        ("episode_loss", (1, 5, 4096, 768), FP32, "torch"),
        ("score_queries", (1, 100, 64, 768), FP32, "torch"),
    ],
)
def test_other_shapes(name, shape, dtype, expected, as_on_a_gpu):
    assert what_auto_runs(name, shape, dtype) == expected


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("episode_mixup", "softmax_max")])
def test_kernels_around_torchs_product(name, device, as_on_a_gpu):
    op = OPS[name]
    inputs = op.inputs(device, ways=33, **({"images": 2000} if "images" in op.sizes else {}))
    op.check(inputs, "auto")
    if op.differentiable:
        op.check(inputs, "auto", [0])
        check(gradient_penalty, op.function, op.oracle, inputs, [0])
        torch.compiler.reset()
        compiled = torch.compile(op.function, fullgraph=True, backend="aot_eager")
        assert_matches(differentiate(compiled, inputs, [0]), op.expect(inputs, [0]))


@pytest.mark.parametrize("score", SCORES)
def test_each_score_after_torchs_product(score, device, as_on_a_gpu):
    OPS["score_queries"].check(OPS["score_queries"].inputs(device, ways=33), "auto", score=score)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_formula_that_score_episodes_has_for_a_gpu(normalize, device, monkeypatch):
    module, op = import_module("hypermix_fast.ops.score_episodes"), OPS["score_episodes"]
    monkeypatch.setattr(module, "has_values", lambda tensor: False)
    monkeypatch.setattr(module, "_LARGE_BYTES", 700)
    op.check(op.inputs(device, episodes=5, images=500), "torch", normalize=normalize)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_after_torchs_product(device, as_on_a_gpu):
    op = OPS["aggregate_codes"]
    codes, labels = op.inputs(device, ways=33)
    labels[:, 1] = labels[0, :, 2] = 0
    expected = op.expect([codes, labels], [0])
    codes[:, 1] = torch.nan
    assert_matches(op.run([codes, labels], "auto", [0]), expected)
