"""The whole model: a backbone, a head and a score."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CONFIG, WEIGHTS, claim
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import header, learned_from
from hypermix_fast.models.heads import Head, HeadSource, head_name, make_head
from hypermix_fast.models.tensors import write_tensors
from hypermix_fast.ops import Score, class_logits, score_queries
from hypermix_fast.ops.checks import check_indices
from hypermix_fast.ops.logits import SCORES


class HyperMix(nn.Module):
    """Builds a classifier from each episode's support images, and scores the episode's queries with it.

    Shapes use E for episodes, S for support images, Q for queries and N for classes. Images have their
    channels last, and are uint8, floats in 0..255 or floats in 0..1.

    Args:
        backbone: Turns images into features. It is shared, not copied.
        head: Turns features into a classifier: a built-in head's name, a `Head` subclass, or an instance.
        score: What `predict` computes from the logits. The default is the head's own choice.
    """

    def __init__(self, backbone: Backbone, head: HeadSource = "residual", score: Score | None = None) -> None:
        super().__init__()
        if not isinstance(backbone, Backbone):
            raise InputError("wrap your network first, to give its image size: Backbone(network, image_size)")
        if not isinstance(head, Head):
            head = make_head(head, backbone.widths).to(backbone.mean.device)
        self.backbone, self.head = backbone, head
        self._check_widths()
        self.score: Score = score or head.default_score
        check_choice("score", self.score, SCORES)
        self._history = dict(backbone.history)

    @property
    def history(self) -> dict[str, Any]:
        """How the model was trained: its settings, its validation figures, and which data it has seen."""
        return self._history

    @history.setter
    def history(self, history: dict[str, Any]) -> None:
        self._history = history
        # A backbone that is taken out of this model must still know its training data.
        self.backbone.history = learned_from(history)

    def resize(self, image_size: int | None) -> Self:
        """Take images of another size from now on, and return the model.

        Args:
            image_size: The new side in pixels, or None to change nothing.
        """
        self.backbone = self.backbone.with_options(image_size=image_size)
        self._check_widths()
        return self

    def _check_widths(self) -> None:
        if self.head.dim != (given := sum(self.backbone.widths)):
            raise InputError(f"the head takes {self.head.dim} features, and the backbone gives {given}")

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """The logits [E, Q, N].

        Args:
            support: Images [E, S, H, W, 3].
            labels: Class numbers [E, S], or soft labels [E, S, N] in which a row of zeros marks padding.
            queries: Images [E, Q, H, W, 3].
        """
        return class_logits(self.head.queries(self.embed(queries)), self.classifier(support, labels))

    def predict(self, support: Tensor, labels: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's score [E, Q] and class [E, Q]. A higher score means more likely known.

        Args:
            support: Images [E, S, H, W, 3].
            labels: Class numbers [E, S], or soft labels [E, S, N] in which a row of zeros marks padding.
            queries: Images [E, Q, H, W, 3].
        """
        vectors = self.head.queries(self.embed(queries))
        return score_queries(vectors, self.classifier(support, labels), self.score)

    def classifier(self, support: Tensor, labels: Tensor) -> Tensor:
        """Each episode's linear classifier [E, N, C+1], with the bias last.

        Args:
            support: Images [E, S, H, W, 3].
            labels: Class numbers [E, S], or soft labels [E, S, N] in which a row of zeros marks padding.
        """
        _check_images(support)
        if not isinstance(labels, Tensor):
            raise InputError(f"labels must be a tensor, not a {type(labels).__name__}")
        soft = labels.is_floating_point()
        if support.ndim != 5 or labels.ndim != 2 + soft or labels.shape[:2] != support.shape[:2]:
            raise InputError(
                "support images [E, S, H, W, 3] need whole-number labels [E, S] or float labels [E, S, N], "
                f"and these are {list(support.shape)} with {labels.dtype} labels {list(labels.shape)}"
            )
        if soft:
            # A weight of zero would not cancel NaN, in the logits or in the gradients.
            support = support.masked_fill((labels == 0).all(-1)[..., None, None, None], 0)
        else:
            n_way = int(labels.max()) + 1
            check_indices("labels", labels, n_way)
            labels = torch.eye(n_way, device=labels.device)[labels.long()]
        return self.head.weights(self.head.codes(self.embed(support)), labels)

    def embed(self, images: Tensor) -> Tensor:
        """The backbone's features [..., D].

        Args:
            images: Images [..., H, W, 3].
        """
        _check_images(images)
        features: Tensor = self.backbone(images.reshape(-1, *images.shape[-3:]))
        return features.view(*images.shape[:-3], self.head.dim)

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write model.safetensors and config.json: both, or neither if anything fails.

        Args:
            folder: Where to write. It is created if need be.
            overwrite: Allow a folder that is not empty. Our old files there are replaced, and others stay.
        """
        with claim(folder) as output:
            output.check((CONFIG, WEIGHTS), overwrite=overwrite)
            with output.replace(last=CONFIG) as scratch:
                write_model(self, scratch)


def write_model(model: HyperMix, folder: Path) -> None:
    """Write the model's two files into a scratch folder."""
    config = header("model") | describe(model)
    write_tensors(folder / WEIGHTS, model.state_dict(), config)
    write_json(folder / CONFIG, config)


def describe(model: HyperMix) -> dict[str, Any]:
    """All that config.json says about a model."""
    backbone = model.backbone
    return {
        "network": backbone.adapter.describe(backbone.network),
        "preprocessing": backbone.preprocessing(),
        "stages": backbone.stages,
        "mirror": backbone.mirror,
        "head": head_name(model.head),
        "score": model.score,
        "history": model.history,
    }


def _check_images(images: object) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a tensor [..., H, W, 3], not a {type(images).__name__}")
