"""The pretraining objective: classify the base classes, and tell how each image was rotated."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits, cross_entropy
from torch.optim import SGD, AdamW, Optimizer

from hypermix_fast.common.errors import check_choice, check_range
from hypermix_fast.data import ImageSet
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.devices import use_bf16
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import Pooling
from hypermix_fast.training.decoded import all_pixels
from hypermix_fast.training.fields import PRECISIONS, convert_fields
from hypermix_fast.training.muon import Muon
from hypermix_fast.training.objective import Batch, ImageFeed, Objective, crop_padding, draw_params
from hypermix_fast.training.small_maps import DenseSmallMaps
from hypermix_fast.training.validation import Validation

WAYS, SHOTS = 5, 5  # of the validation episodes
_WARM_UP_STEPS = 20
_ADAMW_RATE = 0.01  # beside Muon, for the weights that it does not train
_SMALLEST_HALVED = 32


@dataclass(frozen=True)
class PretrainSettings:
    """The defaults are the paper's. docs/training.md describes each field."""

    widths: tuple[int, ...] = (64, 160, 320, 640)
    pooling: Pooling = "average"
    epochs: float = 200
    batch_size: int = 64
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    all_turns: bool = True
    turned_share: float = 0.0
    small_share: float = 0.0
    label_smoothing: float = 0.0
    shift: float = 1.0
    reflect: bool = False
    jitter: float = 0.4
    mirror: bool = False
    flips: bool | None = None
    validations: int = 20
    precision: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        convert_fields(self)
        check_choice("optimizer", self.optimizer, ("sgd", "muon"))
        check_choice("precision", self.precision, PRECISIONS)
        check_range("seed", self.seed, 0, 2**62)
        check_range("epochs", self.epochs, 1e-6, 10**6)
        for name, low in {"batch_size": 2, "learning_rate": 0, "validations": 1}.items():
            check_range(name, getattr(self, name), low)
        for name in ("turned_share", "small_share", "label_smoothing", "shift", "jitter"):
            check_range(name, getattr(self, name), 0, 1)


PRESETS = {
    "quick": PretrainSettings(
        widths=(32, 64, 128, 256),
        pooling="early",
        epochs=3.5,
        batch_size=128,
        optimizer="muon",
        learning_rate=0.08,
        all_turns=False,
        small_share=0.5,
        label_smoothing=0.15,
        shift=0.5,
        reflect=True,
        jitter=0.0,
        mirror=True,
        validations=1,
    ),
    "best": PretrainSettings(
        widths=(48, 96, 192, 384),
        pooling="early",
        epochs=88,
        batch_size=256,
        optimizer="muon",
        learning_rate=0.08,
        all_turns=False,
        turned_share=0.5,
        small_share=0.5,
        label_smoothing=0.1,
        shift=0.75,
        reflect=True,
        jitter=0.2,
        mirror=True,
        validations=1,
    ),
    "paper": PretrainSettings(),
}


def can_halve(backbone: Backbone) -> bool:
    return backbone.adapter.any_size and backbone.image_size >= _SMALLEST_HALVED


def shift_in_pixels(settings: PretrainSettings, backbone: Backbone) -> int:
    return round(settings.shift * crop_padding(backbone.image_size))


class RotationObjective(Objective):
    """With `all_turns`, the paper's loss: every image in four rotations, which a second classifier must tell.

    Otherwise `turned_share` of each batch is rotated, and each rotation of a class is a class of its own.
    """

    def __init__(
        self,
        model: HyperMix,
        train: ImageSet,
        val: ImageSet | None,
        settings: PretrainSettings,
        progress: bool = False,
    ) -> None:
        super().__init__()
        backbone, device = model.backbone, model.backbone.mean.device
        self.network, self.settings, self.images, self.progress = backbone.network, settings, train, progress
        self._model = (model,)  # Not a submodule: a checkpoint needs the network only once.
        self.batch_size = min(settings.batch_size, len(train))
        self.validations = settings.validations if val else 0
        self.steps_per_epoch = len(train) // self.batch_size
        self.steps = max(1, round(settings.epochs * self.steps_per_epoch))
        self.capturable, self.bf16 = backbone.adapter.capturable, use_bf16(settings.precision, device)
        self.halves = can_halve(backbone)
        self.padding = shift_in_pixels(settings, backbone)
        self.validation = val and Validation(val, WAYS, SHOTS)

        self.joint = bool(settings.turned_share) and not settings.all_turns
        self.classifier = nn.Linear(backbone.widths[-1], len(train.classes) * (4 if self.joint else 1))
        self.rotation = nn.Linear(len(train.classes), 4) if settings.all_turns else None
        self.to(device).train().requires_grad_(True)
        self._order: tuple[int, np.ndarray] | None = None

    @cached_property
    def feed(self) -> ImageFeed:
        backbone, settings = self._model[0].backbone.with_options(mirror=False), self.settings
        pixels = all_pixels(self.images, backbone.resize, self.progress)
        total = self.steps * self.batch_size * (4 if settings.all_turns else 1)
        return ImageFeed(pixels, backbone, bf16=self.bf16, reflect=settings.reflect, total_images=total)

    def load(self) -> object:
        return self.feed

    def phase(self, step: int) -> int:
        """1 while images are halved in size, which makes a step several times cheaper."""
        return int(self.halves and step < self.settings.small_share * self.steps)

    def draw(self, step: int, rng: np.random.Generator, generator: Generator) -> Batch:
        epoch, place = divmod(step, self.steps_per_epoch)
        if not self._order or self._order[0] != epoch:
            self._order = (
                epoch,
                np.random.default_rng([self.settings.seed, epoch, 1]).permutation(len(self.images)),
            )
        index = self._order[1][place * self.batch_size :][: self.batch_size, None]
        params = draw_params(
            self.batch_size, self.padding, self.settings.jitter, self.settings.flips, generator
        )
        params = params[:, None]
        if self.settings.all_turns:
            index, params = index.repeat(4, 1), params.repeat(1, 4, 1)
            params[..., 3] = torch.arange(4)
        else:
            rotated = round(self.settings.turned_share * self.batch_size)
            params[:rotated, 0, 3] = 1 + torch.arange(rotated) % 3
        labels = torch.from_numpy(self.images.labels[index])
        return {"rows": self.feed.rows(torch.from_numpy(index)), "params": params, "labels": labels}

    def forward(self, batch: Batch, phase: int) -> Tensor:
        x = self.feed.augment(batch["rows"], batch["params"])
        with DenseSmallMaps() if phase and x.is_cpu else nullcontext():
            features = self.feed.features(avg_pool2d(x, 2) if phase else x)
        logits = self.classifier(features)
        labels, rotations = batch["labels"].flatten(), batch["params"][..., 3].flatten().long()
        targets = 4 * labels + rotations if self.joint else labels
        loss = cross_entropy(logits, targets, label_smoothing=self.settings.label_smoothing)
        if self.rotation is None:
            return loss
        one_hot = rotations[:, None] == torch.arange(4, device=rotations.device)
        return loss + binary_cross_entropy_with_logits(self.rotation(logits), one_hot.float())

    def optimizers(self) -> list[Optimizer]:
        rate = self.settings.learning_rate
        if self.settings.optimizer == "sgd":
            return [SGD(self.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)]
        # Muon rescales its weights, which is safe only where a normalisation follows each convolution.
        ours = self._model[0].backbone.adapter.scale_free
        filters = [p for p in self.parameters() if ours and p.ndim == 4]
        rest = [p for p in self.parameters() if not (ours and p.ndim == 4)]
        adamw = AdamW(rest, _ADAMW_RATE if ours else rate, fused=True, capturable=rest[0].is_cuda)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        return [adamw, Muon(filters, rate, dtype=dtype)] if filters else [adamw]

    def rate(self, step: int) -> float:
        done = step / self.steps
        if self.settings.optimizer == "sgd":
            return 0.2 ** sum(done >= epoch / 200 for epoch in (60, 120, 160))
        return min((step + 1) / _WARM_UP_STEPS, 1 - done)

    def validate(self) -> dict[str, float]:
        assert self.validation
        return self.validation(self._model[0])
