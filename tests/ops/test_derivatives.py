"""Every way of differentiating gives what it gives on a float64 oracle, on every back end."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import hypermix_fast as hm
from hypermix_fast import ops
from hypermix_fast.ops.logits import LOGIT_SCORES
from tests.ops.cases import OPS, as_tuple, floating, scored, upstream

every_backend = pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
pytestmark = pytest.mark.filterwarnings("error:.*batching rule")


def gradient_penalty(loss, xs):
    xs = [x.detach().requires_grad_() for x in xs]
    grads = torch.autograd.grad(loss(*xs), xs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), xs)


def maml(loss, xs):
    """The later inputs depend on the first, as class weights do on a shared backbone."""
    start = xs[0].detach().requires_grad_()

    def task(x):
        return loss(x, *(other * (1 + x.mean().square()) for other in xs[1:]))

    (grad,) = torch.autograd.grad(task(start), start, create_graph=True)
    return torch.autograd.grad(task(start - 0.1 * grad), start)


def dual_numbers(loss, xs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(*(forward_ad.make_dual(x, upstream(x)) for x in xs))).tangent


def batched_gradients(loss, xs):
    xs = [x.detach().requires_grad_() for x in xs]
    return torch.autograd.grad(loss(*xs), xs, xs[0].new_tensor([1, -2]), is_grads_batched=True)


def vmap_over_backward(loss, xs):
    xs = [x.detach().requires_grad_() for x in xs]
    return func.vmap(partial(torch.autograd.grad, loss(*xs), xs))(xs[0].new_tensor([1, -2]))


def per_sample_gradients(loss, xs):
    return func.vmap(func.grad(loss, tuple(range(len(xs)))))(*(torch.stack([x, x / 2]) for x in xs))


WAYS = [
    gradient_penalty,
    maml,
    dual_numbers,
    batched_gradients,
    vmap_over_backward,
    per_sample_gradients,
    pytest.param(lambda loss, xs: func.jvp(loss, tuple(xs), tuple(map(upstream, xs))), id="jvp"),
    pytest.param(lambda loss, xs: func.jacrev(loss, tuple(range(len(xs))))(*xs), id="jacrev"),
    pytest.param(lambda loss, xs: func.hessian(loss)(*xs), id="hessian"),
]
every_way = pytest.mark.parametrize("way", WAYS)


def check(way, function, oracle, inputs, places=None):
    """Differentiate a curved scalar of the outputs with respect to the inputs at `places`."""
    places = floating(inputs) if places is None else places

    def result(function, inputs):
        def loss(*xs):
            given = dict(zip(places, xs, strict=True))
            outputs = as_tuple(function(*(given.get(place, x) for place, x in enumerate(inputs))))
            return sum((out + upstream(out)).sin().sum() for out in outputs if out.is_floating_point())

        return way(loss, [inputs[place] for place in places])

    expected = result(oracle, [x.double() if x.is_floating_point() else x for x in inputs])
    torch.testing.assert_close(result(function, inputs), expected, rtol=2e-4, atol=2e-4, check_dtype=False)


@every_way
@every_backend
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.differentiable])
def test_the_ops(name, backend, way, device):
    op = OPS[name]
    check(way, partial(op.function, backend=backend), op.oracle, op.inputs(device))


@every_way
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("episode_mixup", {}, {}),
        ("score_queries", {}, {"score": "log_odds"}),
        ("score_queries", {}, {"score": "top_logit"}),
        ("episode_loss", {"unknown": True}, {"normalize": True}),
    ],
)
def test_the_first_input_alone_with_options(name, sizes, options, backend, way, device):
    op = OPS[name]
    function = partial(op.function, backend=backend, **options)
    check(way, function, partial(op.oracle, **options), op.inputs(device, **sizes), [0])


@every_way
@every_backend
@pytest.mark.parametrize("name", ["param_mix", "ooe_mix"])
def test_the_random_mixes(name, backend, way, device):
    x, y = OPS["aggregate_codes"].inputs(device)
    inputs = [x, y] if name == "param_mix" else [x, y, x.flip(2)]

    def mix(*inputs):
        return getattr(hm, name)(*inputs, generator=torch.Generator().manual_seed(0), backend=backend)

    # Mixing one-hot samples shows the matrix that this seed draws.
    rows = torch.eye(4 * (len(inputs) - 1), device=device).expand(2, -1, -1)
    matrix = mix(rows[:, :4], y, *[rows[:, 4:]] * (name == "ooe_mix"))[0].double()

    def oracle(x, y, outliers=None):
        if outliers is not None:
            x, y = torch.cat([x, outliers], 1), torch.cat([y, torch.full_like(y, 1 / 3)], 1)
        return matrix @ x, matrix @ y

    check(way, mix, oracle, inputs)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_says_whether_its_slices_share_a_draw(randomness, device):
    x, y = OPS["aggregate_codes"].inputs(device)
    for mix in partial(hm.param_mix, labels=y), partial(hm.ooe_mix, labels=y, outliers=-x):
        one, other = func.vmap(mix, randomness=randomness)(torch.stack([x, x]))[0]
        assert torch.equal(one, other) == (randomness == "same")


@every_way
@pytest.mark.parametrize("score", LOGIT_SCORES)
def test_the_public_formulas(score, way, device):
    def formulas(features, weights):
        return ops.score_logits(ops.class_logits(features, ops.normalize_weights(weights)), score)

    def oracle(features, weights):
        directions = weights[..., :-1] / weights[..., :-1].square().sum(2, keepdim=True).sqrt()
        logits = features @ directions.mT + weights[:, None, :, -1]
        entropy = -(logits.softmax(2) * logits.log_softmax(2)).sum(2)
        others = {"entropy": -entropy, "log_entropy": -entropy.log(), "energy": logits.logsumexp(2)}
        return others[score] if score in others else scored(logits, score)

    check(way, formulas, oracle, OPS["score_queries"].inputs(device))


@pytest.mark.parametrize("way", [gradient_penalty, dual_numbers, WAYS[-1]])
@pytest.mark.parametrize("score", [score for score in LOGIT_SCORES if score != "top_logit"])  # it is linear
def test_absent_classes_and_confident_rows_keep_derivatives_finite(score, way):
    logits = torch.tensor([[1.0, -torch.inf, 0.5], [300.0, 0.0, -torch.inf], [2.0, -torch.inf, -torch.inf]])
    found = way(lambda x: ops.score_logits(x, score)[0].sum(), [logits])
    assert all(x.isfinite().all() for x in as_tuple(found))


@pytest.mark.parametrize("way", [gradient_penalty, dual_numbers, WAYS[-1]])
def test_padding_keeps_the_derivatives_of_a_normalised_loss_finite(way, device):
    codes, labels, features, targets = OPS["episode_loss"].inputs(device)
    labels[:, :, 1] = labels[:, 0] = targets[:, 2] = 0
    codes[:, 0] = features[:, 2] = torch.nan
    loss = partial(ops.episode_loss, normalize=True, backend="triton")
    found = way(lambda *xs: loss(*xs).sum(), [codes, labels, features, targets])
    assert all(x.isfinite().all() for x in as_tuple(found))


@every_backend
def test_forward_mode_follows_the_first_class_of_a_tie(backend, device):
    logits, change = torch.tensor([[1.0, 1.0], [1.0, 0.0]], device=device)
    assert func.jvp(lambda x: ops.softmax_max(x, backend=backend)[0], (logits,), (change,))[1] == 0.25


@every_backend
def test_vmap_over_indices(backend, device):
    op = OPS["episode_mixup"]
    batches = [op.inputs(device, seed=seed) for seed in range(3)]
    found = func.vmap(partial(op.function, backend=backend))(*map(torch.stack, zip(*batches, strict=True)))
    expected = zip(*(op.oracle(*inputs) for inputs in batches), strict=True)
    torch.testing.assert_close(found, tuple(map(torch.stack, expected)))


def without_gradient(name, backend, device):
    """(function, a floating input, an index input) of an op that has no derivatives."""
    if name == "score_episodes":
        codes, features, support, queries = OPS[name].inputs(device)
        return lambda x, i: ops.score_episodes(codes, x, support, i, backend=backend)[0], features, queries
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (3, 4, 4, 3), generator=generator, dtype=torch.uint8).to(device)
    params, std = ops.draw_augmentation(2, 1, 0.4, generator).to(device), torch.ones(3, device=device)
    index = torch.tensor([0, 2], device=device)
    return lambda x, i: ops.augment_images(images, i, params, x, std, backend=backend), 100 * std, index


@every_backend
@pytest.mark.parametrize("name", ["score_episodes", "augment_images"])
def test_ops_without_a_gradient_follow_vmap_and_refuse_derivatives(name, backend, device):
    function, x, index = without_gradient(name, backend, device)
    xs, indices = torch.stack([x, x / 2]), torch.stack([index, index.flip(0)])
    expected = torch.stack([torch.stack([function(x, index) for index in indices]) for x in xs])
    torch.testing.assert_close(func.vmap(func.vmap(function, (None, 0)), (0, None))(xs, indices), expected)
    for way in dual_numbers, per_sample_gradients, lambda loss, xs: func.jacfwd(loss)(*xs):
        with pytest.raises(hm.InputError, match=f"{name} has no derivatives"):
            way(lambda x: function(x, index).sum(), [x])
    constant = func.grad(lambda x: x.sum() * function(x.detach(), index).sum())(x)
    torch.testing.assert_close(constant, expected[0, 0].sum().expand_as(x))
