"""Each op's inputs and its float64 oracle, which shares no code with the package."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch

from hypermix_fast import ops

BACKENDS = ["torch", "triton"]
SCORES = ["msp", "log_odds", "top_logit"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@dataclass
class Op:
    function: Callable
    oracle: Callable
    draw: Callable  # (generator, **sizes) -> inputs
    sizes: dict[str, int]
    differentiable: bool = True

    def inputs(self, device, dtype=torch.float32, seed=0, **sizes):
        drawn = self.draw(torch.Generator().manual_seed(seed), **(self.sizes | sizes))
        return [x.to(device, dtype if x.is_floating_point() else None) for x in drawn]

    def run(self, inputs, backend, wanted=None, **options):
        """(outputs, gradients), with every buffer of the kernels' poisoned first."""
        with poisoned_buffers():
            function = partial(self.function, backend=backend, **options)
            return differentiate(function, inputs, wanted if self.differentiable else ())

    def expect(self, inputs, wanted=None, **options):
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        return differentiate(partial(self.oracle, **options), wide, wanted if self.differentiable else ())

    def check(self, inputs, backend, wanted=None, **options):
        """Compare values and gradients with the oracle's, and return them."""
        found = self.run(inputs, backend, wanted, **options)
        assert_matches(found, self.expect(inputs, wanted, **options))
        return found


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def floating(inputs):
    return [place for place, x in enumerate(inputs) if x.is_floating_point()]


def leaves(inputs, wanted=None):
    wanted = floating(inputs) if wanted is None else wanted
    return [x.detach().requires_grad_(place in wanted) for place, x in enumerate(inputs)]


def upstream(output):
    """A gradient that every dtype holds exactly."""
    steps = torch.arange(output.numel(), device=output.device) * 7 % 13 - 5
    return (steps / 4).view(output.shape).to(output.dtype)


def differentiate(function, inputs, wanted=None, upstream=upstream):
    inputs = leaves(inputs, wanted)
    outputs = as_tuple(function(*inputs))
    live = [output for output in outputs if output.requires_grad]
    sources = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(live, sources, [upstream(output) for output in live]) if sources else ()
    return [output.detach() for output in outputs], list(grads)


def assert_matches(found, expected):
    """Float32 arithmetic, then one rounding to the result's dtype (the interpreter truncates bf16)."""
    for actual, exact in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
        if not exact.is_floating_point():
            torch.testing.assert_close(actual, exact)
            continue
        finite = exact[exact.isfinite()].abs()
        scale = max(finite.max().item(), 1.0) if finite.numel() else 1.0
        rounding = torch.finfo(actual.dtype).eps
        torch.testing.assert_close(
            actual.double(), exact.double(), rtol=rounding, atol=4e-6 * scale, equal_nan=True
        )


@contextmanager
def poisoned_buffers():
    """Fill what `new_empty` returns with NaN or -1, so that an element that is never written shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        buffer = new_empty(*args, **kwargs)
        return buffer.fill_(torch.nan if buffer.is_floating_point() else -1)

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


def spread(x):
    """The same values with a step of 2 on every axis, an offset, and NaN between them."""
    filler = torch.nan if x.is_floating_point() else -1 if x.is_signed() else 255
    view = x.new_full([2 * size + 1 for size in x.shape], filler)[(slice(1, None, 2),) * x.ndim]
    return view.copy_(x)


def transposed(x):
    backwards = list(range(x.ndim))[::-1]
    return x.permute(backwards).contiguous().permute(backwards)


def normal(generator, *shape):
    return torch.randn(shape, generator=generator)


def uniform(generator, *shape):
    return torch.rand(shape, generator=generator)


def below(generator, limit, *shape):
    return torch.randint(max(limit, 1), shape, generator=generator)


def scored(logits, score="msp"):
    prediction = logits.argmax(-1)
    top = logits.gather(-1, prediction[..., None])[..., 0]
    if score == "msp":
        return (top - logits.logsumexp(-1)).exp(), prediction
    if score == "top_logit":
        return top, prediction
    if logits.shape[-1] == 1:
        return top + 1e30, prediction
    rivals = logits.sort(dim=-1, descending=True, stable=True).values[..., 1:]
    return top - rivals.logsumexp(-1), prediction


def draw_mixup(g, episodes, pool, mixes, ways, width, trailing=()):
    rows = normal(g, episodes, pool, width, *trailing), uniform(g, episodes, pool, ways)
    return (
        *rows,
        below(g, pool, episodes, mixes),
        below(g, pool, episodes, mixes),
        uniform(g, episodes, mixes),
    )


def mixup_oracle(x, y, first, second, lam):
    episode = torch.arange(len(x), device=x.device)[:, None]
    return tuple(
        torch.lerp(z[episode, second], z[episode, first], lam.reshape(*lam.shape, *[1] * (z.ndim - 2)))
        for z in (x, y)
    )


def draw_aggregate(g, episodes, samples, ways, width):
    return normal(g, episodes, samples, width), uniform(g, episodes, samples, ways) + 0.25


def aggregate_oracle(codes, labels):
    totals = labels.sum(1)[..., None]
    sums = torch.einsum("esn,esc->enc", labels, codes)
    return torch.where(totals > 0, sums / torch.where(totals > 0, totals, 1), 0)


def draw_softmax(g, episodes, queries, ways):
    return (normal(g, episodes, queries, ways) * 2,)


def draw_queries(g, episodes, queries, ways, width):
    return normal(g, episodes, queries, width) / max(width, 1) ** 0.5, normal(g, episodes, ways, width + 1)


def queries_oracle(features, weights, score="msp"):
    logits = torch.einsum("eqd,end->eqn", features, weights[..., :-1]) + weights[:, None, :, -1]
    return scored(logits, score)


def draw_episodes(g, episodes, images, queries, ways, shots, width):
    tables = normal(g, images, width + 1), normal(g, images, width) / max(width, 1) ** 0.5
    return *tables, below(g, images, episodes, ways, shots), below(g, images, episodes, queries)


def episodes_oracle(codes, features, support, queries, score="msp", normalize=False):
    weights = codes[support].mean(2)
    if normalize:
        weights[..., :-1] = torch.nn.functional.normalize(weights[..., :-1], dim=-1)
    return queries_oracle(features[queries], weights, score)


def draw_loss(g, episodes, samples, queries, ways, width, unknown=False):
    codes, labels = draw_aggregate(g, episodes, samples, ways, width + 1)
    features = normal(g, episodes, queries, width) * 4 / max(width, 1) ** 0.5
    return codes, labels, features, uniform(g, episodes, queries, ways + unknown) / max(ways, 1)


def loss_oracle(codes, support_labels, features, query_labels, normalize=False):
    """With no padding, except that an empty support set leaves no class to score."""
    directions, bias = aggregate_oracle(codes, support_labels).tensor_split([-1], 2)
    if normalize:
        directions = torch.nn.functional.normalize(directions, dim=-1)
    logits = torch.einsum("eqd,end->eqn", features, directions) + bias.mT
    if query_labels.shape[2] > logits.shape[2]:
        logits = torch.cat([logits, torch.zeros_like(logits[..., :1])], 2)
    return (query_labels * (logits.logsumexp(2, keepdim=True) - logits)).sum(2) * bool(codes.shape[1])


OPS = {
    "episode_mixup": Op(
        ops.episode_mixup,
        mixup_oracle,
        draw_mixup,
        {"episodes": 2, "pool": 3, "mixes": 2, "ways": 3, "width": 7},
    ),
    "aggregate_codes": Op(
        ops.aggregate_codes,
        aggregate_oracle,
        draw_aggregate,
        {"episodes": 2, "samples": 4, "ways": 3, "width": 7},
    ),
    "softmax_max": Op(ops.softmax_max, scored, draw_softmax, {"episodes": 2, "queries": 4, "ways": 3}),
    "score_queries": Op(
        ops.score_queries, queries_oracle, draw_queries, {"episodes": 2, "queries": 4, "ways": 3, "width": 7}
    ),
    "episode_loss": Op(
        ops.episode_loss,
        loss_oracle,
        draw_loss,
        {"episodes": 2, "samples": 4, "queries": 5, "ways": 3, "width": 7},
    ),
    "score_episodes": Op(
        ops.score_episodes,
        episodes_oracle,
        draw_episodes,
        {"episodes": 2, "images": 19, "queries": 4, "ways": 3, "shots": 2, "width": 7},
        differentiable=False,
    ),
}
