import pytest
import torch

from hypermix_fast.ops import episode_mixup
from tests.ops.cases import BACKENDS, OPS, assert_matches, differentiate

OP = OPS["episode_mixup"]
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def test_first_has_weight_lam(backend, device):
    x, y = torch.tensor([[[0.0], [8.0]]], device=device), torch.eye(2, device=device)[None]
    first, second = torch.tensor([[[1, 0, 1]], [[0, 0, 0]]], device=device)
    lam = torch.tensor([[0.25, 0.5, 1.0]], device=device)
    x_mixed, y_mixed = episode_mixup(x, y, first, second, lam, backend=backend)
    assert x_mixed.tolist() == [[[2.0], [0.0], [8.0]]]
    assert y_mixed.tolist() == [[[0.75, 0.25], [1.0, 0.0], [0.0, 1.0]]]


@pytest.mark.parametrize(
    "sizes",
    [
        {"pool": 2, "mixes": 1, "width": 3, "trailing": (20, 19)},
        {"pool": 2, "mixes": 1, "ways": 1000},
        {"pool": 2, "mixes": 35},
    ],
    ids=["images", "1000 ways", "rows used often"],
)
def test_more_than_one_block(sizes, backend, device):
    OP.check(OP.inputs(device, episodes=1, **sizes), backend)


def test_full_size_images(backend, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    OP.check(OP.inputs(device, width=3, trailing=(224, 224)), backend)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.permute(0, 1, 4, 2, 3), lambda x: x[..., 1:-1, 1:], lambda x: x[:, :, 0, 0, 0]],
    ids=["channels-last", "cropped", "scalars"],
)
def test_rows_that_are_views(view, backend, device):
    x, *rest = OP.inputs(device, width=2, trailing=(4, 3))
    OP.check([view(x), *rest], backend)


def test_int32_indices(backend, device):
    x, y, first, second, lam = OP.inputs(device)
    OP.check([x, y, first.int(), second, lam], backend)
    OP.check([x, y, first.int(), second.int(), lam], backend, wanted=())


def test_nan_stays_in_the_mixes_that_use_it(backend, device):
    x, y, first, second, lam = OP.inputs(device)
    x[:, 0] = torch.nan
    mixed, _ = episode_mixup(x, y, first, second, lam, backend=backend)
    assert torch.equal(mixed.isnan().any(-1), (first == 0) | (second == 0))


def test_labels_need_no_gradient_when_only_samples_do(backend, device):
    x, *rest = OP.inputs(device)
    x_mixed, y_mixed = episode_mixup(x.requires_grad_(), *rest, backend=backend)
    assert (x_mixed.requires_grad, y_mixed.requires_grad) == (True, False)


def test_compiled_with_a_gradient_for_the_samples_alone(backend, device):
    inputs = OP.inputs(device)
    compiled = torch.compile(
        lambda *xs: episode_mixup(*xs, backend=backend), fullgraph=True, backend="aot_eager"
    )
    assert_matches(differentiate(compiled, inputs, wanted=[0]), OP.expect(inputs, wanted=[0]))
