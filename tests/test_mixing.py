import pytest
import torch
from scipy import stats

import hypermix_fast as hm
from hypermix_fast.ops.mixing import plan_param_mix


def test_param_mix_appends_mixes_of_two_different_samples():
    # One-hot samples show each mix's ingredients.
    support, labels = torch.eye(6).expand(500, 6, 6), torch.eye(3).repeat_interleave(2, 0).expand(500, 6, 3)
    x, y = hm.param_mix(support, labels, generator=torch.Generator().manual_seed(0))
    assert torch.equal(x[:, :6], support)
    assert ((x[:, 6:] > 0).sum(-1) == 2).all()
    torch.testing.assert_close(y, x @ labels)
    assert stats.kstest(x[:, 6:].diagonal(dim1=1, dim2=2).flatten(), stats.beta(2, 5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("unknown_class", [False, True])
def test_ooe_mix_gives_the_query_weight_lambda(unknown_class):
    pool, labels = torch.eye(7).expand(500, 7, 7), torch.eye(4).expand(500, 4, 4)
    generator = torch.Generator().manual_seed(0)
    x, y = hm.ooe_mix(
        pool[:, :4], labels, pool[:, 4:], beta=(3, 1), unknown_class=unknown_class, generator=generator
    )
    inside, outside = x[..., :4], x[..., 4:].sum(-1, keepdim=True)
    torch.testing.assert_close(y, torch.cat([inside, outside], -1) if unknown_class else inside + outside / 4)
    assert torch.equal(inside[:, :4], labels)
    assert stats.kstest(inside[:, 4:].sum(-1).flatten(), stats.beta(3, 1).cdf).pvalue > 1e-3


def test_a_generator_repeats_and_leaves_the_global_one_alone():
    x, y = torch.randn(2, 5, 3, 4, 4), torch.eye(5).expand(2, 5, 5)
    state = torch.get_rng_state()
    first, second = (hm.param_mix(x, y, generator=torch.Generator().manual_seed(3))[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())


def test_bad_arguments_are_named():
    x, y = torch.randn(2, 5, 3), torch.eye(5).expand(2, 5, 5)
    with pytest.raises(hm.InputError, match="beta must be two positive"):
        hm.param_mix(x, y, beta=(0, 1))
    with pytest.raises(hm.InputError, match="do not match"):
        hm.ooe_mix(x, y, torch.randn(2, 5, 4))
    with pytest.raises(hm.InputError, match="labels must have shape"):
        hm.param_mix(x, y[:, :4])


def padded_episodes(count=3000):
    """One-hot samples, of which rows 1 and 4 and class 2 are padding."""
    labels = torch.eye(4)[[0, 0, 1, 3, 0, 3]]
    labels[[1, 4]] = 0
    return torch.eye(6).repeat(count, 1, 1), labels.repeat(count, 1, 1)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["param_mix", "ooe_mix"])
def test_what_padding_holds_changes_nothing(name, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    results = []
    for filler in 0.0, 7.0, torch.nan:
        x, labels = (part.to(device) for part in padded_episodes(2))
        labels[1] = 0  # an episode that is all padding
        x[~labels.any(2)] = filler
        inputs = x.requires_grad_(), labels, *[torch.ones_like(x)] * (name == "ooe_mix")
        mixed, y = getattr(hm, name)(*inputs, generator=torch.Generator().manual_seed(0), backend=backend)
        results.append((mixed, y, *torch.autograd.grad(mixed.square().sum(), x)))
        real = labels.any(2).repeat(1, 2)
        torch.testing.assert_close(y.sum(2), real.float())
        assert not mixed[~real].any() and not y[..., 2].any()
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_partners_are_uniform_over_the_other_real_samples():
    x, labels = padded_episodes()
    mixed, y = hm.param_mix(x, labels, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(y, mixed @ labels)
    uses, real = (mixed[:, 6:] > 0).sum(0), [0, 2, 3, 5]
    assert not uses[:, [1, 4]].any()
    for row in real:
        assert stats.chisquare(uses[row, [other for other in real if other != row]]).pvalue > 1e-3


def test_a_lone_real_sample_is_mixed_with_itself():
    x, labels = torch.tensor([[[9.0], [2.0], [9.0]]]), torch.tensor([[[0.0], [1.0], [0.0]]])
    torch.testing.assert_close(hm.param_mix(x, labels)[0].flatten(), torch.tensor([0.0, 2, 0, 0, 2, 0]))


def test_an_outlier_is_spread_over_the_classes_that_the_episode_has():
    query, label = torch.zeros(1, 1, 1), torch.tensor([[[1.0, 0, 0, 0]]])
    x, y = hm.ooe_mix(query, label, query + 1, support_labels=torch.eye(4)[None, :3])
    share = x[0, 1]
    torch.testing.assert_close(y[0, 1], (1 - share) * label[0, 0] + share * torch.tensor([1, 1, 1, 0]) / 3)


@pytest.mark.parametrize("rows", [1, 2, 7, 25])
def test_draws_without_padding_are_one_randint_and_one_beta(rows, device):
    """Checkpoints store the generator's state, so a resumed run depends on this."""
    ours, planned, plain = (torch.Generator(device).manual_seed(5) for _ in range(3))
    eye = torch.eye(rows, device=device).expand(3, -1, -1)
    offsets = torch.randint(1, max(rows, 2), (3, rows), generator=plain, device=device)
    partners = (torch.arange(rows, device=device) + offsets) % rows
    lam = torch._sample_dirichlet(eye.new_tensor([2, 5]).repeat(3, rows, 1), plain)[..., :1]
    mixed, _ = hm.param_mix(eye, eye, generator=ours)
    torch.testing.assert_close(mixed[:, rows:], lam * eye + (1 - lam) * eye[0, partners])
    plan = plan_param_mix(3, rows, (2, 5), planned, device)
    assert plan.second[:, rows:].equal(partners) and plan.lam[:, rows:].equal(lam[..., 0])
    assert ours.get_state().equal(plain.get_state()) and planned.get_state().equal(plain.get_state())


def test_padding_is_found_without_reading_a_value_on_the_host():
    x, labels = (part.to("meta") for part in padded_episodes(2))
    assert hm.param_mix(x, labels, generator=torch.Generator())[0].shape == (2, 12, 6)
    assert hm.ooe_mix(x, labels, x, generator=torch.Generator())[0].shape == (2, 12, 6)
