import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops import episode_loss
from tests.ops.cases import BACKENDS, OPS, assert_matches, differentiate, upstream

OP = OPS["episode_loss"]
pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
with_and_without_norms = pytest.mark.parametrize("normalize", [False, True], ids=["plain", "normalised"])
with_and_without_unknown = pytest.mark.parametrize("unknown", [False, True], ids=["closed", "unknown"])


def test_one_hot_labels_give_the_cross_entropy_of_class_means(backend, device):
    codes, _, features, _ = OP.inputs(device, episodes=1, samples=6)
    eye, targets = torch.eye(3, device=device), torch.tensor([0, 2, 1, 1, 0], device=device)
    means = codes[0].unflatten(0, (3, 2)).mean(1)
    expected = cross_entropy(features[0] @ means[:, :-1].T + means[:, -1], targets, reduction="none")
    found = episode_loss(
        codes, eye.repeat_interleave(2, 0)[None], features, eye[targets][None], backend=backend
    )
    torch.testing.assert_close(found[0], expected)


@with_and_without_norms
@with_and_without_unknown
@pytest.mark.parametrize("ways", [1, 8, 11])
def test_options_over_more_than_one_block(ways, unknown, normalize, backend, device):
    inputs = OP.inputs(device, episodes=1, samples=9, queries=9, ways=ways, width=130, unknown=unknown)
    OP.check(inputs, backend, normalize=normalize)


def test_the_papers_sizes(backend, device):
    OP.check(OP.inputs(device, episodes=1, samples=25, queries=20, ways=5, width=640), backend, [0, 2])


@with_and_without_norms
@with_and_without_unknown
@pytest.mark.parametrize("ways", [3, 33])
def test_padding_changes_nothing_and_gets_no_gradient(ways, unknown, normalize, backend, device):
    """The first support row, query and class are padding, and the query labels put weight on that class."""
    inputs = OP.inputs(device, episodes=1, ways=ways, unknown=unknown)
    codes, features = (pad(x, (0, 0, 1, 0), value=torch.nan) for x in inputs[::2])
    labels, targets = (pad(x, (1, 0, 1, 0)) for x in inputs[1::2])
    targets[:, 1:, 0] = 0.5
    (losses,), grads = differentiate(
        lambda *xs: episode_loss(*xs, normalize=normalize, backend=backend),
        [codes, labels, features, targets],
        upstream=lambda out: pad(upstream(out[:, 1:]), (1, 0), value=1),
    )
    real = [grad[:, 1:, place % 2 :] for place, grad in enumerate(grads)]
    assert_matches(([losses[:, 1:]], real), OP.expect(inputs, normalize=normalize))
    assert not any(
        x.any() for x in (losses[:, 0], grads[0][:, 0], grads[2][:, 0], grads[1][..., 0], grads[3][..., 0])
    )
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("size", [0.0, 1e-14], ids=["zero", "under the clamp"])
def test_normalizing_weights_with_almost_no_norm(size, backend, device):
    codes, *rest = OP.inputs(device)
    codes[..., :-1] *= size
    OP.check([codes, *rest], backend, normalize=True)


@with_and_without_unknown
def test_logits_whose_exponentials_overflow(unknown, backend, device):
    codes = torch.tensor([[[1.0, 0.0], [-1.0, 0.0]]], device=device)
    features, eye = torch.tensor([[[500.0], [500.0]]], device=device), torch.eye(2, device=device)[None]
    (losses,), _ = OP.check([codes, eye, features, pad(eye, (0, int(unknown)))], backend)
    assert losses.tolist() == [[0, 1000]]


def test_nan_reaches_the_losses_that_depend_on_it(backend, device):
    codes, labels, features, targets = OP.inputs(device, episodes=4, queries=2)
    features[0, 1, 3] = codes[1, 1, 0] = labels[2, 0, 1] = targets[3, 0, 0] = torch.nan
    spoiled = episode_loss(codes, labels, features, targets, backend=backend).isnan()
    assert spoiled.tolist() == [[False, True], [True, True], [True, True], [True, False]]


@pytest.mark.parametrize("columns", [2, 5])
def test_query_labels_of_another_width_are_named(columns, backend, device):
    *inputs, targets = OP.inputs(device)
    with pytest.raises(InputError, match=r"\[E, Q, N\] or \[E, Q, N\+1\] with N = 3"):
        episode_loss(*inputs, targets.new_ones(2, 5, columns), backend=backend)
