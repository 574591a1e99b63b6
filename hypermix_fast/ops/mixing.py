"""The paper's two augmentations. Each draws a random plan of pairs and weights, then mixes by it."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch._functorch.pyfunctorch import (
    VmapInterpreter,
    retrieve_all_functorch_interpreters,
    temporarily_clear_interpreter_stack,
)
from torch.nn.functional import pad

from hypermix_fast.common.errors import InputError
from hypermix_fast.ops.backend import Backend
from hypermix_fast.ops.checks import has_values, signature
from hypermix_fast.ops.derivatives import transformed
from hypermix_fast.ops.episode_mixup import episode_mixup

Beta = tuple[float, float]

_check_support = signature(support="E S>0 ...", labels="E S N")
_check_queries = signature(
    queries="E Q>0 ...", labels="E Q N>0", outliers="E U>0 ...", support_labels="E S N"
)


class MixPlan(NamedTuple):
    """The last three arguments of `episode_mixup`, each [E, M]."""

    first: Tensor
    second: Tensor
    lam: Tensor


def param_mix(
    support: Tensor,
    labels: Tensor,
    *,
    beta: Beta = (2.0, 5.0),
    generator: Generator | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """ParamMix: extend a support set with a mix of each sample and another, chosen at random.

    Args:
        support: [E, S, ...], the S support samples (images or features) of each of E episodes.
        labels: [E, S, N], their soft labels. A row of zeros is padding: it is never mixed in, and it and
            its mix come back as zeros.
        beta: The two parameters of the Beta distribution that each sample's own weight is drawn from.
        generator: The source of random numbers; torch's global one by default.
        backend: As for `episode_mixup`.

    Returns:
        Samples [E, 2S, ...] and labels [E, 2S, N]: the support set, then the mixes.
    """
    _check_support(support, labels)
    real, (episodes, rows, _) = labels.any(2), labels.shape
    with _drawing():
        numbers = _partner_numbers(episodes, rows, generator, _source(generator, support))
        lam = _draw_lam(numbers, beta, generator)
    plan = _keep_and_mix(_other_real_rows(_moved(numbers, real), real), _moved(lam, real))
    return episode_mixup(_zero_padding(support, real), labels, *plan, backend=backend)


def ooe_mix(
    queries: Tensor,
    labels: Tensor,
    outliers: Tensor,
    *,
    beta: Beta = (20.0, 20.0),
    unknown_class: bool = False,
    support_labels: Tensor | None = None,
    generator: Generator | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """OOE-Mix (Eqs. 9 and 10): extend the queries with a mix of each and a random out-of-episode sample.

    Args:
        queries: [E, Q, ...], the Q queries (images or features) of each of E episodes.
        labels: [E, Q, N], their soft labels. A row of zeros is padding: it and its mix come back as zeros.
        outliers: [E, U, ...], samples of classes that are not in the episode. Any of them may be drawn.
        beta: The two parameters of the Beta distribution that each query's own weight is drawn from.
        unknown_class: Whether an outlier's label is one more class. Otherwise it is spread evenly over
            the episode's classes.
        support_labels: [E, S, N], to say which of the N classes each episode has: those with any weight
            here. By default they are those with any weight in `labels`, so pass this if a class may have
            no query.
        generator: The source of random numbers; torch's global one by default.
        backend: As for `episode_mixup`.

    Returns:
        Samples [E, 2Q, ...] and labels [E, 2Q, N], or [E, 2Q, N+1] with `unknown_class`: the queries, then
        the mixes.
    """
    support_labels = labels if support_labels is None else support_labels
    _check_queries(queries, labels, outliers, support_labels)
    if queries.shape[2:] != outliers.shape[2:]:
        raise InputError(f"queries {list(queries.shape)} and outliers {list(outliers.shape)} do not match")
    real, (episodes, rows, _), count = labels.any(2), labels.shape, outliers.shape[1]
    with _drawing():
        plan = plan_ooe_mix(episodes, rows, count, beta, generator, _source(generator, queries))
    first, second, lam = (_moved(part, real) for part in plan)
    second = torch.where(real.repeat(1, 2), second, first)
    pool = torch.cat([_zero_padding(queries, real), outliers], 1)
    targets = with_outliers(labels, count, unknown_class, support_labels)
    return episode_mixup(pool, targets, first, second, lam, backend=backend)


def with_outliers(
    labels: Tensor, count: int, unknown_class: bool, support_labels: Tensor | None = None
) -> Tensor:
    """Append the labels of `count` outliers to labels [..., Q, N]. See `ooe_mix` for the other arguments."""
    if unknown_class:
        labels = pad(labels, (0, 1, 0, count))
        labels[..., labels.shape[-2] - count :, -1] = 1
        return labels
    present = (labels if support_labels is None else support_labels).any(-2, keepdim=True).to(labels.dtype)
    uniform = present / present.sum(-1, keepdim=True).clamp_min(1)
    return torch.cat([labels, uniform.expand(*labels.shape[:-2], count, -1)], -2)


def plan_identity(episodes: int, rows: int, device: torch.device | None = None) -> MixPlan:
    """Keep `rows` rows as they are."""
    own = torch.arange(rows, device=device).expand(episodes, rows)
    return MixPlan(own, own, torch.ones(episodes, rows, device=device))


def plan_param_mix(
    episodes: int, rows: int, beta: Beta, generator: Generator | None, device: torch.device | None = None
) -> MixPlan:
    """For a support set of `rows` samples with no padding."""
    numbers = _partner_numbers(episodes, rows, generator, device)
    partners = _other_ranks(numbers, torch.arange(rows, device=device), rows, max(rows - 1, 1))
    return _keep_and_mix(partners, _draw_lam(numbers, beta, generator))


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
    return _keep_and_mix(partners, _draw_lam(partners, beta, generator))


def check_beta(name: str, beta: Beta) -> None:
    if len(beta) != 2 or not min(beta) > 0:
        raise InputError(f"{name} must be two positive numbers, not {beta}")


def _partner_numbers(
    episodes: int, rows: int, generator: Generator | None, device: torch.device | None
) -> Tensor:
    """Large random integers, whose remainders are close to uniform for any number of real rows.

    Their range is a multiple of rows - 1, so with no padding a remainder is what `randint(rows - 1)` draws.
    """
    others = max(rows - 1, 1)
    return torch.randint(others * (2**24 // others + 1), (episodes, rows), generator=generator, device=device)


def _other_ranks(numbers: Tensor, ranks: Tensor, count: Tensor | int, others: Tensor | int) -> Tensor:
    """For each of `count` rows, one of the `others`: a step of at least 1 never pairs a row with itself."""
    return (ranks + 1 + numbers % others) % count


def _other_real_rows(numbers: Tensor, real: Tensor) -> Tensor:
    """A partner for each row [E, S], from the other real rows. A padding row is its own partner."""
    seen = real.cumsum(1)
    count = seen[:, -1:]
    ranks = _other_ranks(numbers, seen - 1, count.clamp_min(1), (count - 1).clamp_min(1))
    real_first = real.byte().argsort(dim=1, descending=True, stable=True)
    return torch.where(real, real_first.gather(1, ranks), torch.arange(real.shape[1], device=real.device))


def _draw_lam(like: Tensor, beta: Beta, generator: Generator | None) -> Tensor:
    check_beta("beta", beta)
    shape = torch.stack([torch.full_like(like, value, dtype=torch.get_default_dtype()) for value in beta], -1)
    # torch.distributions.Beta draws through this function too, but takes no generator.
    return torch._sample_dirichlet(shape, generator)[..., 0]


def _keep_and_mix(partners: Tensor, lam: Tensor) -> MixPlan:
    kept = plan_identity(partners.shape[0], partners.shape[1], partners.device)
    return MixPlan(*(torch.cat(pair, 1) for pair in zip(kept, (kept.first, partners, lam), strict=True)))


def _zero_padding(samples: Tensor, real: Tensor) -> Tensor:
    if has_values(real) and real.all():
        return samples
    return torch.where(real.view(*real.shape, *[1] * (samples.ndim - 2)), samples, 0)


def _drawing() -> AbstractContextManager[object]:
    """Draw outside `torch.func`, unless a `vmap` asks for different draws for its slices.

    `hessian` and `jacfwd` use a `vmap` that would refuse random numbers.
    """
    if not transformed() or any(
        isinstance(level, VmapInterpreter) and level.randomness() == "different"
        for level in retrieve_all_functorch_interpreters()
    ):
        return nullcontext()
    return temporarily_clear_interpreter_stack()


def _source(generator: Generator | None, samples: Tensor) -> torch.device:
    return samples.device if generator is None else generator.device


def _moved(drawn: Tensor, like: Tensor) -> Tensor:
    return drawn.to(like.device, non_blocking=like.is_cuda)
