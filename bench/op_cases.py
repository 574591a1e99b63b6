"""What the ops' benchmarks share: their inputs, their three sides, and the check of values."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

from bench.baselines import ops as eager
from hypermix_fast import ops

SHOTS = 5
DIFFERENTIATED = {  # the inputs that training wants gradients for
    "episode_mixup": [0],
    "aggregate_codes": [0],
    "softmax_max": [0],
    "score_queries": [0, 1],
    "episode_loss": [0, 2],
}

both_machines = pytest.mark.on("cpu", "gpu")
every_side = pytest.mark.parametrize("side", ["ours", "eager", "compile"])
every_size = pytest.mark.parametrize("episodes", [4, 4096])
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


class Shape(NamedTuple):
    """The defaults are the paper's sizes."""

    episodes: int
    ways: int = 5
    queries: int = 20
    width: int = 640


def draw(name, count, machine):
    """Inputs for `count` episodes at the paper's sizes."""
    inputs = draw_shape(name, Shape(machine.size(count, min(count, 2))), machine)
    if name == "episode_mixup" and count < 100:  # 4,096 episodes of images would not fit every machine
        inputs[0] = torch.randn(*inputs[0].shape[:2], 3, 32, 32, device=machine.device)
    return inputs


def draw_shape(name, shape, machine, dtype=torch.float32):
    with machine.device:
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in _DRAWS[name](*shape, machine)]
    if name == "score_episodes" and machine.name == "gpu":
        # The evaluator pads the rows in the same way on a GPU. Every side gets the same table.
        inputs[0] = torch.nn.functional.pad(inputs[0], (0, 15))[:, :-15]
    return inputs


def _mixup(episodes, ways, queries, width, machine):
    pool = ways * SHOTS
    rows = torch.randn(episodes, pool, width), torch.rand(episodes, pool, ways)
    return *rows, *torch.randint(pool, (2, episodes, pool)), torch.rand(episodes, pool)


def _support(episodes, ways, queries, width, machine):
    return torch.randn(episodes, ways * SHOTS, width + 1), torch.rand(episodes, ways * SHOTS, ways)


def _queries(episodes, ways, queries, width, machine):
    return torch.randn(episodes, queries, width) / width**0.5, torch.randn(episodes, ways, width + 1)


def _loss(episodes, ways, queries, width, machine):
    asked = torch.randn(episodes, queries, width), torch.randn(episodes, queries, ways).softmax(2)
    return *_support(episodes, ways, queries, width, machine), *asked


def _episodes(episodes, ways, queries, width, machine):
    images = machine.size(12_000, 100)
    indices = torch.randint(images, (episodes, ways, SHOTS)), torch.randint(images, (episodes, queries))
    return torch.randn(images, width + 1), torch.randn(images, width) / width**0.5, *indices


def _images(rows, ways, queries, width, machine, pairs=()):
    images = torch.randint(256, (machine.size(38_400, 100), 32, 32, 3), dtype=torch.uint8)
    index = torch.randint(len(images), (rows, *pairs))
    params = ops.draw_augmentation(index.numel(), 4, 0.4)
    params[:, 3] = 0 if pairs else torch.arange(rows) % 4
    inputs = images, index, params.view(*index.shape, 7), torch.full((3,), 120.0), torch.full((3,), 60.0)
    return (*inputs, torch.rand(rows)) if pairs else inputs


_DRAWS = {
    "episode_mixup": _mixup,
    "aggregate_codes": _support,
    "softmax_max": lambda episodes, ways, queries, *_: [torch.randn(episodes, queries, ways)],
    "score_queries": _queries,
    "episode_loss": _loss,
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


def side_of(name, side, machine):
    """The op through `auto` ("ours"), its kernel whatever the rule says ("triton"), or a baseline."""
    if side in ("ours", "triton"):
        return our_op(name) if side == "ours" else our_op(name, backend="triton")
    return machine.compile(eager_op(name)) if side == "compile" else eager_op(name)


def time_op(timer, name, count, side, backward=False):
    machine, inputs = timer.machine, draw(name, count, timer.machine)
    if machine.smoke and count > 100 and (side == "compile" or machine.name == "cpu"):
        pytest.skip("a smoke run traces one size")
    call, size = checked_call(name, side_of(name, side, machine), inputs, backward)
    unit = "images" if name.startswith("augment") else "episodes"
    case = f"op {name}, {count:,} {unit}" + (", with backward" if backward else "")
    timer.op(case, side, call, bytes=size, count=count)


def checked_call(name, function, inputs, backward=False, error=1e-4, ties=1e-4, checked=None):
    """A call without arguments that matches eager torch in float32, and the fewest bytes that it can move.

    Values may differ by a relative `error`, except that a near tie may go either way and takes its gradient
    along: that may spoil a share `ties` of them. `checked` limits the check to that many of the results.
    """
    places = DIFFERENTIATED[name] if backward else []
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    for place in places:
        wide[place].requires_grad_()
        inputs[place].requires_grad_()
    first = _tuple(function(*inputs))[0].detach()
    upstream = torch.randn_like(first)

    def with_backward(function, inputs, upstream):
        outputs = _tuple(function(*inputs))
        gradients = torch.autograd.grad(outputs[0], [inputs[place] for place in places], upstream)
        return outputs[0].detach(), *gradients

    call = partial(with_backward, function, inputs, upstream) if backward else partial(function, *inputs)
    expected = with_backward(eager_op(name), wide, upstream.float()) if backward else eager_op(name)(*wide)
    results = _tuple(call())
    for found, wanted in list(zip(results, _tuple(expected), strict=True))[:checked]:
        if wanted.is_floating_point():
            size = wanted.square().mean().sqrt().item()
            wrong = ~torch.isclose(found.float(), wanted, rtol=error, atol=error * size)
        else:
            wrong = found != wanted
        assert wrong.sum() <= ties * wrong.numel(), f"{name}: {int(wrong.sum())} values differ"
    moved = [*inputs, *results, *[upstream] * backward]
    if name.startswith("augment"):
        return call, sum(x.nbytes for x in moved[1:]) + inputs[1].numel() * inputs[0][0].nbytes
    if name == "score_episodes":  # No more rows than the episodes name.
        moved[:2] = (table[: index.numel()] for table, index in zip(inputs[:2], inputs[2:], strict=True))
    return call, sum(x.nbytes for x in moved)


def _tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)
