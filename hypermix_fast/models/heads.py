"""Heads: from the features of a support set to a linear classifier.

A head works on each image alone until Eq. 7, so an image is encoded once however many episodes use it.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from hypermix_fast.ops import Backend, Score, aggregate_codes, class_logits, normalize_weights

_HIDDEN = 256


class Head(nn.Module):
    """`widths` are the sizes of the backbone's stages, which lie side by side in its features."""

    kind: ClassVar[str]
    default_score: ClassVar[Score] = "log_odds"
    averages_codes: ClassVar[bool] = True  # the weights are Eq. 7's, so `score_episodes` can fuse them
    unit_weights: ClassVar[bool] = False  # ... and are then scaled to unit length
    has_unknown_logit: ClassVar[bool] = False  # trained against a constant logit of 0 for "none of these"

    def __init__(self, widths: int | Sequence[int]) -> None:
        super().__init__()
        self.widths = [widths] if isinstance(widths, int) else list(widths)
        self.dim = sum(self.widths)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """features [..., D] -> (codes [..., C+1] for a support image, vectors [..., C] for a query)."""
        return self.codes(features), self.queries(features)

    def codes(self, features: Tensor) -> Tensor:
        return self.forward(features)[0]

    def queries(self, features: Tensor) -> Tensor:
        return self.forward(features)[1]

    def weights(self, codes: Tensor, labels: Tensor, backend: Backend = "auto") -> Tensor:
        """codes [E, S, C+1], soft labels [E, S, N] -> [E, N, C+1], the bias last.

        A class with no weight is padding: its bias is -inf, so it never wins.
        """
        weights = self._fit(codes, labels, backend)
        empty = labels.sum(1).unsqueeze(-1) <= 0
        return torch.cat([weights[..., :-1], weights[..., -1:].masked_fill(empty, -math.inf)], -1)

    def _fit(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        weights = aggregate_codes(codes, labels, backend=backend)
        return normalize_weights(weights) if self.unit_weights else weights


class CosineHead(Head):
    """Cosine prototypes, with nothing to train. A logit is 10 times the cosine."""

    kind, default_score, unit_weights = "cosine", "top_logit", True

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit = normalize(features, dim=-1)
        return pad(unit, (0, 1)), 10 * unit


class PaperHead(Head):
    """The paper's hypernetwork: an MLP that writes each support image's weights and bias."""

    kind = "mlp"

    def __init__(self, widths: int | Sequence[int]) -> None:
        super().__init__(widths)
        self.hypernetwork = _mlp(self.dim)

    def codes(self, features: Tensor) -> Tensor:
        codes: Tensor = self.hypernetwork(features)
        return codes

    def queries(self, features: Tensor) -> Tensor:
        return features


class ResidualHead(Head):
    """The default: whitened cosine prototypes, plus a hypernetwork whose output starts at zero.

    Call `whiten` with the base classes' features first; until then it is cosine prototypes.
    The top logit is trained against 0 for "none of these", so its level means something.
    """

    kind, default_score, unit_weights, has_unknown_logit = "residual", "top_logit", True, True
    mean: Tensor
    whitening: Tensor

    def __init__(self, widths: int | Sequence[int]) -> None:
        super().__init__(widths)
        self.register_buffer("mean", torch.zeros(self.dim))
        self.register_buffer("whitening", torch.eye(self.dim))
        self.hypernetwork = _mlp(self.dim)
        for parameter in self.hypernetwork[-1].parameters():
            nn.init.zeros_(parameter)
        self.log_scale = nn.Parameter(torch.tensor(math.log(25.0)))
        self.offset = nn.Parameter(torch.tensor(0.3))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        start = normalize((self._unit_stages(features) - self.mean) @ self.whitening, dim=-1)
        change = self.hypernetwork(start)
        unit = normalize(start + change[..., :-1], dim=-1)
        scale = self.log_scale.exp()
        return torch.cat([unit, scale * (change[..., -1:] - self.offset)], -1), scale * unit

    @torch.no_grad()
    def whiten(self, features: Tensor, labels: Tensor, shrinkage: float = 2.0) -> None:
        """Centre on features [n, D], and undo their covariance within the classes `labels` [n].

        The covariance gains `shrinkage` times its mean eigenvalue; infinity leaves centring alone.
        """
        x = self._unit_stages(features.float()).cpu().double()
        _, labels, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
        self.mean.copy_(x.mean(0))
        # Each stage gets 0.7 times the spread of the next deeper one.
        spreads = [part.var(0).sum().sqrt().clamp_min(1e-6) for part in x.split(self.widths, 1)]
        gains = torch.stack([0.7**depth / spread for depth, spread in enumerate(reversed(spreads))]).flip(0)
        gains = gains.repeat_interleave(torch.tensor(self.widths))
        means = x.new_zeros(len(counts), self.dim).index_add_(0, labels, x) / counts[:, None]
        residuals = (x - means[labels]) * gains
        values, vectors = torch.linalg.eigh(residuals.T @ residuals / len(x))
        relative = values.clamp_min(0) / values.mean().clamp_min(1e-12)
        self.whitening.copy_(gains[:, None] * (vectors * (1 + relative / shrinkage).rsqrt()) @ vectors.T)

    def _unit_stages(self, features: Tensor) -> Tensor:
        return torch.cat([normalize(part, dim=-1) for part in features.split(self.widths, -1)], -1)


class ProtoNetHead(Head):
    """ProtoNet (Snell et al., 2017): a logit is minus the squared distance to the class mean."""

    kind, averages_codes = "protonet", False

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        # With its squared norm appended, a query's distance to a mean is linear in it.
        return pad(features, (0, 2)), torch.cat([features, features.square().sum(-1, keepdim=True)], -1)

    def _fit(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        means = aggregate_codes(codes, labels, backend=backend)[..., :-2]
        norms = means.square().sum(-1, keepdim=True)
        return torch.cat([2 * means, -torch.ones_like(norms), -norms], -1)


class FineTuneHead(Head):
    """A linear classifier fitted to each episode's L2-normalised support features, from zero.

    It takes `STEPS` steps of gradient descent with momentum on the mean cross-entropy. The weights stay in
    the span of the S support features, so a step costs S x S x N, whatever D is.
    """

    kind, averages_codes = "finetune", False
    STEPS, RATE, MOMENTUM = 100, 1.0, 0.9

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit = normalize(features, dim=-1)
        return pad(unit, (0, 1), value=1.0), unit

    def _fit(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        gram = class_logits(codes[..., :-1], codes)
        mass = labels.sum(-1, keepdim=True)
        rate = self.RATE / mass.sum(1, keepdim=True)
        absent = torch.zeros_like(labels).masked_fill(labels.sum(1, keepdim=True) <= 0, -math.inf)
        mix = velocity = torch.zeros_like(labels)
        for _ in range(self.STEPS):
            errors = labels - mass * torch.baddbmm(absent, gram, mix).softmax(-1)
            velocity = self.MOMENTUM * velocity + errors
            mix = mix + rate * velocity
        return mix.mT @ codes


HEADS: dict[str, Any] = {
    head.kind: head for head in (ResidualHead, PaperHead, CosineHead, ProtoNetHead, FineTuneHead)
}


def _mlp(dim: int) -> nn.Sequential:
    layers = nn.Linear(dim, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(_HIDDEN, dim + 1))
