"""What the ops' benchmarks share: their inputs, their three sides, and the check of values."""

from functools import partial

import pytest
import torch

from bench.baselines import ops as eager
from hypermix_fast import ops

WAYS, SHOTS, QUERIES, WIDTH = 5, 5, 20, 640

both_machines = pytest.mark.on("cpu", "gpu")
every_side = pytest.mark.parametrize("side", ["ours", "eager", "compile"])
every_size = pytest.mark.parametrize("episodes", [4, 4096])
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def draw(name, count, machine):
    """Inputs for `count` episodes at the paper's sizes. Those that training differentiates come first."""
    with machine.device:
        return _DRAWS[name](machine.size(count, min(count, 2)), count < 100, machine)


def _mixup(episodes, small, machine):
    # At the paper's sizes it mixes images; 4,096 episodes of them would not fit every machine.
    row, pool = (3, 32, 32) if small else (WIDTH,), WAYS * SHOTS
    pairs = torch.randint(pool, (2, episodes, pool))
    return (
        torch.randn(episodes, pool, *row),
        torch.rand(episodes, pool, WAYS),
        *pairs,
        torch.rand(episodes, pool),
    )


def _episodes(episodes, small, machine):
    images = machine.size(12_000, 100)
    # The evaluator pads the rows in the same way on a GPU. Every side gets the same table.
    codes = torch.randn(images, WIDTH + (16 if machine.name == "gpu" else 1))[:, : WIDTH + 1]
    indices = torch.randint(images, (episodes, WAYS, SHOTS)), torch.randint(images, (episodes, QUERIES))
    return codes, torch.randn(images, WIDTH) / WIDTH**0.5, *indices


def _images(rows, small, machine, pairs=()):
    images = torch.randint(256, (machine.size(38_400, 100), 32, 32, 3), dtype=torch.uint8)
    index = torch.randint(len(images), (rows, *pairs))
    params = ops.draw_augmentation(index.numel(), 4, 0.4)
    params[:, 3] = 0 if pairs else torch.arange(rows) % 4
    inputs = images, index, params.view(*index.shape, 7), torch.full((3,), 120.0), torch.full((3,), 60.0)
    return (*inputs, torch.rand(rows)) if pairs else inputs


_DRAWS = {
    "episode_mixup": _mixup,
    "aggregate_codes": lambda e, *_: (
        torch.randn(e, WAYS * SHOTS, WIDTH + 1),
        torch.rand(e, WAYS * SHOTS, WAYS),
    ),
    "softmax_max": lambda e, *_: (torch.randn(e, QUERIES, WAYS),),
    "score_queries": lambda e, *_: (
        torch.randn(e, QUERIES, WIDTH) / WIDTH**0.5,
        torch.randn(e, WAYS, WIDTH + 1),
    ),
    "score_episodes": _episodes,
    "augment_images": _images,
    "augment_images, mixing": partial(_images, pairs=(2,)),
}


def our_op(name, **options):
    if name == "augment_images, mixing":
        return lambda *inputs: ops.augment_images(*inputs[:5], lam=inputs[5], **options)
    return partial(getattr(ops, name), **options) if options else getattr(ops, name)


def eager_op(name):
    return getattr(eager, name.partition(",")[0])


def time_op(timer, name, count, side, backward=False):
    machine, inputs = timer.machine, draw(name, count, timer.machine)
    if machine.smoke and count > 100 and (side == "compile" or machine.name == "cpu"):
        pytest.skip("a smoke run traces one size")
    function = our_op(name) if side == "ours" else eager_op(name)
    function = machine.compile(function) if side == "compile" else function
    call, size = checked_call(name, function, inputs, backward)
    unit = "images" if name.startswith("augment") else "episodes"
    case = f"op {name}, {count:,} {unit}" + (", with backward" if backward else "")
    timer.op(case, side, call, bytes=size, count=count)


def checked_call(name, function, inputs, backward=False):
    """A call without arguments that matches eager torch, and the fewest bytes that it can move."""
    sources = [x.requires_grad_() for x in inputs[: 1 + (name == "score_queries")]] if backward else []
    expected = _tuple(eager_op(name)(*inputs))
    upstream = torch.randn_like(expected[0])

    def with_backward(function):
        outputs = _tuple(function(*inputs))
        gradients = torch.autograd.grad(outputs[0], sources, upstream)
        return outputs[0].detach(), *gradients

    if backward:
        expected = with_backward(eager_op(name))
    call = partial(with_backward, function) if backward else partial(function, *inputs)
    for found, wanted in zip(_tuple(call()), expected, strict=True):
        # A near tie may go either way, and takes its gradient along.
        wrong = ~torch.isclose(found, wanted, rtol=1e-4, atol=1e-4)
        assert wrong.sum() <= 1e-4 * wrong.numel(), f"{name}: {int(wrong.sum())} values differ"
    moved = [*inputs, *expected, *[upstream] * backward]
    if name.startswith("augment"):
        return call, sum(x.nbytes for x in moved[1:]) + inputs[1].numel() * inputs[0][0].nbytes
    if name == "score_episodes":  # No more rows than the episodes name.
        moved[:2] = (table[: index.numel()] for table, index in zip(inputs[:2], inputs[2:], strict=True))
    return call, sum(x.nbytes for x in moved)


def _tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)
