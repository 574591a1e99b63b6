import pytest
import torch
from torch.nn.functional import conv2d

from hypermix_fast.models.winograd import Conv3x3
from tests import tiny


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr("hypermix_fast.models.winograd._PAYS", True)


@pytest.mark.parametrize("shape", [(130, 2, 2), (300, 4, 4), (70, 8, 8), (3, 10, 21), (1, 68, 68), (2, 3, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_gradients_match_the_direct_sum_in_float64(shape, layout):
    conv = tiny.seeded(lambda: Conv3x3(40, 56)).to(memory_format=layout)
    x = (
        tiny.seeded(lambda: torch.randn(shape[0], 40, *shape[1:]))
        .contiguous(memory_format=layout)
        .requires_grad_()
    )
    ours, exact = conv(x), conv2d(x.double(), conv.weight.double(), padding=1)
    assert ("Convolution" in type(ours.grad_fn).__name__) == (shape == (2, 3, 3))
    grad = tiny.seeded(lambda: torch.randn(exact.shape), 1)
    results = [(y, *torch.autograd.grad(y, (x, conv.weight), grad.to(y))) for y in (ours, exact)]
    for value, truth in zip(*results, strict=True):
        assert (value - truth).norm() / truth.norm() < 1e-5


@pytest.mark.parametrize("side", [2, 4])
def test_under_autocast_the_error_is_at_most_twice_torchs_own(side):
    conv, x = tiny.seeded(lambda: Conv3x3(40, 56)), tiny.seeded(lambda: torch.randn(130, 40, side, side))
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = conv(x.bfloat16()), conv2d(x.bfloat16(), conv.weight, padding=1)
    exact = conv2d(x.double(), conv.weight.double(), padding=1)
    results = [(y, *torch.autograd.grad(y.square().sum(), conv.weight)) for y in (ours, theirs, exact)]
    for value, rival, truth in zip(*results, strict=True):
        assert (value - truth).norm() <= 2 * (rival - truth).norm()


def test_a_gradient_penalty_can_differentiate_twice():
    conv = tiny.seeded(lambda: Conv3x3(48, 48))
    x = tiny.seeded(lambda: torch.randn(8, 48, 8, 8)).requires_grad_()

    def penalty_gradient(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), conv.weight)[0]

    ours, exact = penalty_gradient(conv(x)), penalty_gradient(conv2d(x, conv.weight, padding=1))
    assert (ours - exact).norm() / exact.norm() < 1e-4
