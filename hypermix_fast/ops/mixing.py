"""The paper's two augmentations. Each is a random plan, drawn apart from the mixing that follows it."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops.backend import Backend
from hypermix_fast.ops.checks import signature
from hypermix_fast.ops.episode_mixup import episode_mixup

Beta = tuple[float, float]

_check_support = signature(support="E S>0 ...", labels="E S N")
_check_queries = signature(queries="E Q>0 ...", labels="E Q N>0", outliers="E U>0 ...")


class MixPlan(NamedTuple):
    """The last three arguments of `episode_mixup`, each [E, M]."""

    first: Tensor
    second: Tensor
    lam: Tensor

    def to(self, device: torch.device) -> "MixPlan":
        return MixPlan(*(part.to(device, non_blocking=device.type == "cuda") for part in self))


def param_mix(
    support: Tensor,
    labels: Tensor,
    *,
    beta: Beta = (2.0, 5.0),
    generator: Generator | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """ParamMix: the support set, followed by as many mixes of two of its samples, for Eq. 7.

    support [E, S, ...] (images or features), labels [E, S, N] -> ([E, 2S, ...], [E, 2S, N]).
    """
    _check_support(support, labels)
    plan = plan_param_mix(len(labels), labels.shape[1], beta, generator, _source(generator, support))
    return episode_mixup(support, labels, *plan.to(support.device), backend=backend)


def ooe_mix(
    queries: Tensor,
    labels: Tensor,
    outliers: Tensor,
    *,
    beta: Beta = (20.0, 20.0),
    unknown_class: bool = False,
    generator: Generator | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """OOE-Mix (Eqs. 9 and 10): the queries, followed by a mix of each with an out-of-episode sample.

    queries [E, Q, ...], labels [E, Q, N], outliers [E, U, ...] -> ([E, 2Q, ...], [E, 2Q, N]).
    An outlier's label is uniform; with `unknown_class` it is one more class, and labels are [E, 2Q, N+1].
    """
    _check_queries(queries, labels, outliers)
    if queries.shape[2:] != outliers.shape[2:]:
        raise InputError(f"queries {list(queries.shape)} and outliers {list(outliers.shape)} do not match")
    count = outliers.shape[1]
    plan = plan_ooe_mix(len(labels), labels.shape[1], count, beta, generator, _source(generator, queries))
    pool, targets = torch.cat([queries, outliers], 1), with_outliers(labels, count, unknown_class)
    return episode_mixup(pool, targets, *plan.to(queries.device), backend=backend)


def with_outliers(labels: Tensor, count: int, unknown_class: bool) -> Tensor:
    """Append the labels of `count` outliers to labels [..., Q, N]."""
    if not unknown_class:
        return pad(labels, (0, 0, 0, count), value=1 / labels.shape[-1])
    labels = pad(labels, (0, 1, 0, count))
    labels[..., labels.shape[-2] - count :, -1] = 1
    return labels


def plan_identity(episodes: int, rows: int, device: torch.device | None = None) -> MixPlan:
    """Keep `rows` rows as they are."""
    own = torch.arange(rows, device=device).expand(episodes, rows)
    return MixPlan(own, own, torch.ones(episodes, rows, device=device))


def plan_param_mix(
    episodes: int, rows: int, beta: Beta, generator: Generator | None, device: torch.device | None = None
) -> MixPlan:
    # An offset of at least 1 never pairs a sample with itself.
    offset = torch.randint(1, max(rows, 2), (episodes, rows), generator=generator, device=device)
    return _keep_and_mix((torch.arange(rows, device=device) + offset) % rows, beta, generator)


def plan_ooe_mix(
    episodes: int,
    rows: int,
    outliers: int,
    beta: Beta,
    generator: Generator | None,
    device: torch.device | None = None,
) -> MixPlan:
    """For a pool of `rows` queries followed by `outliers` outliers. The query has weight lambda."""
    partners = torch.randint(rows, rows + outliers, (episodes, rows), generator=generator, device=device)
    return _keep_and_mix(partners, beta, generator)


def check_beta(name: str, beta: Beta) -> None:
    if len(beta) != 2 or not min(beta) > 0:
        raise InputError(f"{name} must be two positive numbers, not {beta}")


def _keep_and_mix(partners: Tensor, beta: Beta, generator: Generator | None) -> MixPlan:
    check_beta("beta", beta)
    kept = plan_identity(len(partners), partners.shape[1], partners.device)
    shape = torch.stack([torch.full_like(kept.lam, value) for value in beta], -1)
    # torch.distributions.Beta draws through this function too, but takes no generator.
    mixed = MixPlan(kept.first, partners, torch._sample_dirichlet(shape, generator)[..., 0])
    return MixPlan(*(torch.cat(pair, 1) for pair in zip(kept, mixed, strict=True)))


def _source(generator: Generator | None, samples: Tensor) -> torch.device:
    return samples.device if generator is None else generator.device
