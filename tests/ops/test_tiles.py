"""The forms that small inputs do not reach: tensor cores, and the tiles for large batches."""

from collections import Counter

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from hypermix_fast.kernels import launch, score_episodes
from hypermix_fast.kernels.plans import MAX_PLANS, plan
from hypermix_fast.ops import softmax_max
from tests.ops.cases import OPS, SCORES, floating, spread, transposed

PRODUCTS = ["aggregate_codes", "score_queries", "score_episodes", "episode_loss"]
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
every_product = pytest.mark.parametrize("name", PRODUCTS)


def draw(name, device, dtype=FP32, **sizes):
    """One episode, from enough images that no two classes tie."""
    sizes = {"episodes": 1, "images": 2000} | sizes
    return OPS[name].inputs(device, dtype, **{axis: sizes[axis] for axis in sizes.keys() & OPS[name].sizes})


def without_labels(name):
    """The labels' gradient has one form, which is slow in the interpreter."""
    return {"aggregate_codes": [0], "episode_loss": [0, 2, 3]}.get(name)


@pytest.fixture
def fresh_plans(monkeypatch):
    """For a test that changes what launchers would plan."""
    plan.cache_clear()
    yield monkeypatch
    plan.cache_clear()


@every_product
@pytest.mark.parametrize(
    "dtypes", [(FP32, FP32), (BF16, BF16), (FP16, FP16), (BF16, FP32), (FP32, BF16), (FP16, BF16)], ids=str
)
def test_tensor_cores_round_no_operand(name, dtypes, device):
    inputs = draw(name, device, ways=29, width=70)
    for place in floating(inputs):
        inputs[place] = inputs[place].to(dtypes[place % 2])
    OPS[name].check(inputs, "triton", without_labels(name))


@every_product
def test_more_than_one_tile_on_every_axis(name, device):
    ways = 40 if name == "score_episodes" else 130  # it takes a program for each class
    inputs = draw(name, device, samples=70, queries=130, ways=ways, width=65)
    OPS[name].check(inputs, "triton", without_labels(name))


@every_product
@pytest.mark.parametrize("layout", [spread, transposed])
def test_any_strides(name, layout, device):
    OPS[name].check([layout(x) for x in draw(name, device, episodes=2, ways=33)], "triton")


@every_product
@pytest.mark.parametrize("axis", ["episodes", "queries", "width"])
def test_empty_axes(name, axis, device):
    OPS[name].check(draw(name, device, ways=33, **{axis: 0}), "triton")


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("ways", [25, 40])
def test_each_score(score, ways, device):
    features, weights = draw("score_queries", device, ways=ways)
    weights[:, 1, -1] = -torch.inf
    OPS["score_queries"].check([features, weights], "triton", score=score)
    OPS["score_episodes"].check(
        draw("score_episodes", device, ways=ways), "triton", score=score, normalize=True
    )


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("dtype", "ways"), [(FP32, 3), (FP32, 12), (BF16, 3)], ids=str)
def test_the_tiles_for_large_batches(name, dtype, ways, device, fresh_plans):
    fresh_plans.setattr(launch, "_LARGE", 1)
    OPS[name].check(draw(name, device, dtype, ways=ways, samples=9), "triton")


def test_many_ways_are_scored_a_chunk_of_episodes_at_a_time(device, fresh_plans):
    fresh_plans.setattr(score_episodes, "_MAX_SCRATCH", 2 * 33 * 12)
    OPS["score_episodes"].check(draw("score_episodes", device, episodes=3, ways=33), "triton")


def test_plans_are_reused_and_bounded(device, fresh_plans):
    logits = torch.zeros(9, 3, device=device)
    for rows in (
        logits[:4],
        logits[4:8],
        logits[1:5],
        logits[:4].half(),
        logits[:8:2],
    ):  # the second is no news
        softmax_max(rows, backend="triton")
    assert plan.cache_info()[:3] == (1, 4, MAX_PLANS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts in the interpreter")
@pytest.mark.parametrize(
    ("name", "ways", "reads"),
    [
        # How many times each input is read, at 128 columns, 8 queries and one episode.
        ("aggregate_codes", 5, [1, 1]),
        ("aggregate_codes", 64, [1, 2]),
        ("softmax_max", 5, [1]),
        ("score_queries", 5, [1, 2]),
        ("score_queries", 100, [1, 1]),
        ("episode_loss", 5, [1, 2, 1, 1]),
    ],
)
def test_bytes_read(name, ways, reads, monkeypatch):
    inputs, counts = draw(name, "cpu", ways=ways, width=128, queries=8), Counter()
    load = InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        used = pointers.data[mask.data.astype(bool)]
        for place, x in enumerate(inputs):
            counts[place] += int(((used >= x.data_ptr()) & (used < x.data_ptr() + x.nbytes)).sum())
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    OPS[name].function(*inputs, backend="triton")
    assert [counts[place] / x.numel() for place, x in enumerate(inputs)] == reads
