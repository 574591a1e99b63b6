"""Heads that only the reproduction uses: other readings of the paper's hypernetwork, and a cheap ProtoNet."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from hypermix_fast.models.heads import PaperHead, ProtoNetHead

LENGTH = 10
_PROTONET_LENGTH = 5  # Squared distances between much longer features saturate the softmax.


class FixedLengthHead(PaperHead):
    """The paper's hypernetwork, on features that are scaled to `LENGTH`."""

    capturable = True

    def codes(self, features: Tensor) -> Tensor:
        return super().codes(self.queries(features))

    def queries(self, features: Tensor) -> Tensor:
        return LENGTH * normalize(features, dim=-1)


class CosineClassifierHead(FixedLengthHead):
    """The hypernetwork writes a direction and no bias, so a logit is `LENGTH` times a cosine."""

    unit_weights = capturable = True

    def codes(self, features: Tensor) -> Tensor:
        return pad(super().codes(features)[..., :-1], (0, 1))


class LinearProtoNetHead(ProtoNetHead):
    """ProtoNet on a frozen backbone. It trains a linear layer, which starts as the identity, and a scale.

    Args:
        widths: The number of features.
        length: The usual length of a feature vector, which decides the scale to start from.
    """

    capturable = True
    training_defaults: ClassVar = {}

    def __init__(self, widths: int | Sequence[int], length: float) -> None:
        super().__init__(widths)
        self.length = length
        self.change = nn.Parameter(torch.zeros(self.dim, self.dim))
        self.log_scale = nn.Parameter(torch.tensor(math.log(_PROTONET_LENGTH)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward((features + features @ self.change) * (self.log_scale.exp() / self.length))
