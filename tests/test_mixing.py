import pytest
import torch
from scipy import stats

import hypermix_fast as hm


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
