"""The whole model: a backbone, a head and a score."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.common.files import StrPath
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.heads import HEADS, Head
from hypermix_fast.ops import Score, class_logits, score_queries
from hypermix_fast.ops.checks import check_indices
from hypermix_fast.ops.logits import SCORES


class HyperMix(nn.Module):
    """Writes a classifier from each episode's support images, and scores its queries.

    Images are [E, count, H, W, 3] in 0..255. Support labels are class numbers [E, S] or soft labels
    [E, S, N]; a row of zeros is padding. `history` records how the model was trained.
    """

    def __init__(self, backbone: Backbone, head: Head | str = "residual", score: Score | None = None) -> None:
        super().__init__()
        if not isinstance(backbone, Backbone):
            raise InputError("wrap your network first, to give its image size: Backbone(network, image_size)")
        if isinstance(head, str):
            check_choice("head", head, HEADS)
            head = HEADS[head](backbone.widths).to(backbone.mean.device)
        assert isinstance(head, Head)
        self.backbone, self.head = backbone, head
        self._check_widths()
        self.score: Score = score or head.default_score
        check_choice("score", self.score, SCORES)
        self.history: dict[str, Any] = {}

    def resize(self, image_size: int | None) -> Self:
        """Take images of another size from now on, if one is given."""
        if image_size:
            self.backbone = self.backbone.with_options(image_size=image_size)
            self._check_widths()
        return self

    def _check_widths(self) -> None:
        if self.head.dim != (given := sum(self.backbone.widths)):
            raise InputError(f"the head takes {self.head.dim} features, and the backbone gives {given}")

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """The logits [E, Q, N]."""
        return class_logits(self.head.queries(self.embed(queries)), self.classifier(support, labels))

    def predict(self, support: Tensor, labels: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """(score [E, Q], class [E, Q]). A higher score means more likely known."""
        vectors = self.head.queries(self.embed(queries))
        return score_queries(vectors, self.classifier(support, labels), self.score)

    def classifier(self, support: Tensor, labels: Tensor) -> Tensor:
        """Each episode's weights [E, N, C+1], the bias last."""
        codes = self.head.codes(self.embed(support))
        if not labels.is_floating_point():
            n_way = int(labels.max()) + 1
            check_indices("labels", labels, n_way)
            labels = torch.eye(n_way, device=labels.device)[labels.long()]
        return self.head.weights(codes, labels)

    def embed(self, images: Tensor) -> Tensor:
        """[..., H, W, 3] -> features [..., D]."""
        features: Tensor = self.backbone(images.reshape(-1, *images.shape[-3:]))
        return features.view(*images.shape[:-3], self.head.dim)

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write model.safetensors and config.json, whole or not at all."""
        from hypermix_fast.models.saving import save

        save(self, folder, overwrite=overwrite)
