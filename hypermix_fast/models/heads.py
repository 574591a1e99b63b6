"""Heads: from the features of a support set to a linear classifier.

A head works on each image alone until the support images are combined into class weights (Eq. 7 of the
paper). So an image is encoded once, however many episodes use it.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.models.copies import own_copy
from hypermix_fast.models.correction import BaseCorrection
from hypermix_fast.ops import Backend, Score, aggregate_codes, class_logits, normalize_weights

ADAMW_RATE = 2e-4
_HIDDEN = 256


class Head(nn.Module):
    """The base class of heads. A head turns the features of support images into a linear classifier.

    It maps each support image to a code (C weights and a bias), and each query to a vector of C values. By
    default a class's weights are the mean of its codes, and a logit is their product with a query's vector.
    A subclass defines `forward`, or both `codes` and `queries`. It may also override `fit_weights`.

    Args:
        widths: The number of features, or of each of the backbone's stages. `self.dim` is their sum.

    Attributes:
        default_score: The score that a model with this head uses.
        unit_weights: Scale each class's mean code to unit length, apart from its bias.
        has_unknown_logit: Train against one more logit, a constant 0, that stands for "none of these".
        joins_stages: `train` gives this head several of the backbone's stages, where it has them.
        whitens: `train` calls `whiten` before its first step.
        training_defaults: Settings that replace the preset's when `train` is given this head.
        averages_codes: Set this to allow the fused kernels, if `fit_weights` and `weights` are inherited.
        separate_classes: Set this if a class's weights depend only on its own images. Large support sets are
            then fitted a few classes at a time.
        capturable: Set this if nothing in the head waits for the GPU, so that steps replay as a CUDA graph.
    """

    default_score: ClassVar[Score] = "log_odds"
    unit_weights: ClassVar[bool] = False
    has_unknown_logit: ClassVar[bool] = False
    joins_stages: ClassVar[bool] = False
    whitens: ClassVar[bool] = False
    training_defaults: ClassVar[Mapping[str, Any]] = {}
    averages_codes: ClassVar[bool] = False
    separate_classes: ClassVar[bool] = False
    capturable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """A fast path that a parent opted into must not bypass, or break on, the code of a subclass."""
        super().__init_subclass__()
        own = vars(cls)
        cls.capturable = own.get("capturable", False)
        if any(_defined_in(cls, name) is not Head for name in ("weights", "fit_weights")):
            cls.averages_codes = False
            cls.separate_classes = own.get("separate_classes", False)

    def __init__(self, widths: int | Sequence[int]) -> None:
        super().__init__()
        _check_methods(type(self))
        self.widths = [int(widths)] if isinstance(widths, int | Integral) else list(widths)
        self.dim = sum(self.widths)

    @property
    def kind(self) -> str:
        """The name under which the head is saved: a built-in head's own, or else the name of its class."""
        return head_name(self)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's code [..., C+1] for use in a support set, and its vector [..., C] for use as a query.

        Args:
            features: The backbone's features [..., D].
        """
        return self.codes(features), self.queries(features)

    def codes(self, features: Tensor) -> Tensor:
        """The codes [..., C+1] of support images.

        Args:
            features: The backbone's features [..., D].
        """
        return self.forward(features)[0]

    def queries(self, features: Tensor) -> Tensor:
        """The vectors [..., C] of queries.

        Args:
            features: The backbone's features [..., D].
        """
        return self.forward(features)[1]

    def weights(self, codes: Tensor, labels: Tensor, backend: Backend = "auto") -> Tensor:
        """Each episode's classifier [E, N, C+1], with the bias last.

        This is `fit_weights`, except that a class with no images gets a bias of -inf, so that it never wins.

        Args:
            codes: The support images' codes [E, S, C+1].
            labels: Their soft labels [E, S, N]. A row of zeros is padding.
            backend: Which implementation of the ops to use.
        """
        weights = self.fit_weights(codes, labels, backend)
        empty = labels.sum(1).unsqueeze(-1) <= 0
        return torch.cat([weights[..., :-1], weights[..., -1:].masked_fill(empty, -math.inf)], -1)

    def fit_weights(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        """Combine codes into class weights [E, N, C+1]. The default is each class's mean (Eq. 7).

        Args:
            codes: The support images' codes [E, S, C+1].
            labels: Their soft labels [E, S, N]. A row of zeros is padding.
            backend: Which implementation of the ops to use.
        """
        weights = aggregate_codes(codes, labels, backend=backend)
        return normalize_weights(weights) if self.unit_weights else weights

    def whiten(self, features: Tensor, labels: Tensor, shrinkage: float = 2.0) -> None:
        """Fit the head's statistics to the training classes. `train` calls this if `whitens` is set.

        Args:
            features: The features [n, D] of training images, on the CPU.
            labels: Their class numbers [n].
            shrinkage: The setting of that name: how far to regularise the statistics.
        """
        raise InputError(f"{type(self).__name__} has no whiten method")


def _defined_in(cls: type, name: str) -> type:
    return next(parent for parent in cls.__mro__ if name in vars(parent))


def _check_methods(cls: type[Head]) -> None:
    """`forward` and the pair `codes` and `queries` must agree, since different callers use each."""
    forward, codes, queries = (_defined_in(cls, name) for name in ("forward", "codes", "queries"))
    if forward is Head and Head in (codes, queries):
        raise InputError(
            f"{cls.__name__} must define forward(features), which returns (codes, vectors), "
            "or both codes(features) and queries(features)"
        )
    if Head is not forward and {codes, queries} - {Head, forward}:
        raise InputError(
            f"{cls.__name__} has forward from one class and codes or queries from another, so they could "
            "disagree: override the same methods that its parent defines, or all three"
        )


class CosineHead(Head):
    """Cosine prototypes, with nothing to train. A logit is 10 times the cosine."""

    default_score, unit_weights = "top_logit", True
    averages_codes = separate_classes = capturable = True

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit = normalize(features, dim=-1)
        return pad(unit, (0, 1)), 10 * unit


class PaperHead(Head):
    """The paper's hypernetwork: an MLP that writes each support image's weights and bias."""

    averages_codes = separate_classes = capturable = True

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

    Until `whiten` is called, it is plain cosine prototypes. It trains against a constant logit for "none of
    these", so the top logit says how near a query is to any class. `train` may add a base correction.
    """

    default_score = "top_logit"
    unit_weights = has_unknown_logit = joins_stages = whitens = True
    averages_codes = separate_classes = capturable = True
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
        self.correction: BaseCorrection | None = None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit, bias = self.changed(self.whitened(features))
        code, bias, vector = (unit, bias, unit) if self.correction is None else self.correction(unit, bias)
        scale = self.log_scale.exp()
        return torch.cat([code, scale * bias], -1), scale * vector

    def changed(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """The unit vectors and biases that the hypernetwork makes of whitened features [..., D]."""
        change = self.hypernetwork(start).to(start.dtype)  # Autocast may narrow the products, but no more.
        return normalize(start + change[..., :-1], dim=-1), change[..., -1:] - self.offset

    def make_room(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        """Have a base correction of the size of the one among these saved tensors, or none."""
        means = tensors.get(f"{prefix}correction.means")
        self.correction = None if means is None else BaseCorrection(len(means), self.dim).to(self.mean)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if f"{prefix}mean" in state_dict:  # A partial load may leave the head out.
            self.make_room(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)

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

    def whitened(self, features: Tensor) -> Tensor:
        """Features [..., D] after the centring and whitening, at unit length."""
        centred = self._unit_stages(features) - self.mean
        return normalize((centred @ self.whitening).to(centred.dtype), dim=-1)

    def _unit_stages(self, features: Tensor) -> Tensor:
        return torch.cat([normalize(part, dim=-1) for part in features.split(self.widths, -1)], -1)


class ProtoNetHead(Head):
    """ProtoNet (Snell et al., 2017): a logit is minus the squared distance to the class mean."""

    separate_classes = capturable = True
    # It has no parameters, so training it means training the backbone. Its logits are unscaled distances,
    # whose gradients are large enough for the paper's SGD to diverge.
    training_defaults: ClassVar = {"finetune": True, "optimizer": "adamw", "learning_rate": ADAMW_RATE}

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        # With its squared norm appended, a query's distance to a mean is linear in it.
        return pad(features, (0, 2)), torch.cat([features, features.square().sum(-1, keepdim=True)], -1)

    def fit_weights(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        means = aggregate_codes(codes, labels, backend=backend)[..., :-2]
        norms = means.square().sum(-1, keepdim=True)
        return torch.cat([2 * means, -torch.ones_like(norms), -norms], -1)


class LinearHead(Head):
    """A linear classifier fitted to each episode's L2-normalised support features, from zero.

    It takes `STEPS` steps of gradient descent with momentum on the mean cross-entropy. The weights stay in
    the span of the S support features, so a step costs S x S x N, whatever D is.
    """

    capturable = True
    STEPS, RATE, MOMENTUM = 100, 1.0, 0.9

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit = normalize(features, dim=-1)
        return pad(unit, (0, 1), value=1.0), unit

    def fit_weights(self, codes: Tensor, labels: Tensor, backend: Backend) -> Tensor:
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


HEADS: dict[str, type[Head]] = {
    "residual": ResidualHead,
    "mlp": PaperHead,
    "cosine": CosineHead,
    "protonet": ProtoNetHead,
    "linear": LinearHead,
    "finetune": LinearHead,  # Its earlier name, which is easily confused with `train(finetune=True)`.
}
UNTRAINED_HEADS = ("cosine", "protonet", "linear", "finetune")

HeadSource: TypeAlias = str | type[Head] | Head


def head_class(head: object) -> type[Head]:
    if isinstance(head, str):
        check_choice("head", head, HEADS)
        return HEADS[head]
    cls = head if isinstance(head, type) else type(head)
    if not issubclass(cls, Head):
        raise InputError(f"head must be a name, a subclass of Head or an instance of one, not {head!r}")
    return cls


def head_name(head: HeadSource) -> str:
    """The name of a built-in head, or the class name of any other."""
    cls = head_class(head)
    return next((name for name, known in HEADS.items() if known is cls), cls.__name__)


def make_head(head: HeadSource, widths: Sequence[int]) -> Head:
    """A new head for features of these widths, or a copy of an instance."""
    return own_copy(head) if isinstance(head, Head) else head_class(head)(widths)


def _mlp(dim: int) -> nn.Sequential:
    layers = nn.Linear(dim, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(_HIDDEN, dim + 1))
