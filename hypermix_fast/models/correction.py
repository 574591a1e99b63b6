"""The base correction: lower the logits of images that are near the training classes.

Such an image has a high cosine to many others, so it makes unknown queries look known.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hypermix_fast.models.config import QUERY_TERM_GAIN

_NEAREST = 4
_SUPPORT_SHARE = 0.5  # A support image's correction is this share of a query's.
# A class's mean code has about this length, and is divided by it when it is scaled to unit length.
_MEAN_LENGTH = 0.6


class BaseCorrection(nn.Module):
    """An image's nearness is its mean cosine to the nearest few base class means, less the usual value.

    A support image's nearness goes into its bias. A query's goes into one more coordinate of its vector,
    which meets a constant in every code. So the classifier stays linear, and needs no other op.
    """

    means: Tensor
    usual: Tensor
    weight: Tensor

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, dim))
        self.register_buffer("usual", torch.zeros(()))
        self.register_buffer("weight", torch.zeros(()))

    @classmethod
    def fit(cls, base: Tensor, labels: Tensor, new: Tensor) -> "BaseCorrection":
        """From unit vectors [n, D] of base images with their labels, and [m, D] of other classes' images."""
        classes, labels = labels.cpu().unique(return_inverse=True)
        correction = cls(len(classes), base.shape[1])
        correction.means = normalize(correction.means.index_add_(0, labels, base.cpu()))
        # Without this, the division by the mean code's length would favour classes with few images.
        correction.usual = correction.nearness(new.cpu()).mean()
        return correction.to(base.device)

    def nearness(self, unit: Tensor) -> Tensor:
        nearest = (unit @ self.means.T).topk(min(_NEAREST, len(self.means)), -1).values
        return nearest.mean(-1, keepdim=True) - self.usual

    def forward(self, unit: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The corrected code, bias and query vector, from the head's unit vectors [..., D] and biases."""
        term = -self.weight * self.nearness(unit)
        # The constant is small, so that it hardly changes the length of the mean code.
        constant = torch.full_like(term, _MEAN_LENGTH / QUERY_TERM_GAIN)
        code, vector = (torch.cat([unit, last], -1) for last in (constant, QUERY_TERM_GAIN * term))
        return code, bias + _SUPPORT_SHARE * term, vector
