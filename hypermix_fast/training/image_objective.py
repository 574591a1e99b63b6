"""What the pretraining objectives share: batches of augmented images, the optimisers and validation."""

import math
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import avg_pool2d
from torch.optim import SGD, AdamW, Optimizer

from hypermix_fast.data import ImageSet
from hypermix_fast.models.devices import use_bf16
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.decoded import all_pixels
from hypermix_fast.training.muon import Muon
from hypermix_fast.training.objective import Batch, Function, ImageFeed, Objective, draw_params
from hypermix_fast.training.pretrain_settings import (
    SHOTS,
    WAYS,
    PretrainSettings,
    can_halve,
    shift_in_pixels,
)
from hypermix_fast.training.small_maps import DenseSmallMaps
from hypermix_fast.training.validation import Validation

_WARM_UP_STEPS = 20
_ADAMW_RATE = 0.01  # beside Muon, for the weights that it does not train
_ADAMW_DECAY = 0.05


class ImageObjective(Objective):
    """Trains a backbone for some epochs of the training images. A subclass adds its layers and its loss.

    A batch has `rows` and `labels` [B, R], and `params` [B, R, 7], where R is 4 with `all_turns` and else 1.
    With mixup each has an axis of 2 after R, for the two images, and `lam` [B, R] is the first one's weight.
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
        backbone, self.device = model.backbone, model.backbone.mean.device
        self.network, self.settings, self.images, self.progress = backbone.network, settings, train, progress
        self._model = (model,)  # Not a submodule: a checkpoint needs the network only once.
        self.batch_size = min(settings.batch_size, len(train))
        self.validations = settings.validations if val else 0
        self.steps_per_epoch = len(train) // self.batch_size
        self.steps = max(1, round(settings.epochs * self.steps_per_epoch))
        self.capturable, self.bf16 = backbone.adapter.capturable, use_bf16(settings.precision, self.device)
        self.halves = can_halve(backbone)
        self.padding = shift_in_pixels(settings, backbone)
        self.validation = val and Validation(val, WAYS, SHOTS)
        self.train().requires_grad_(True)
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
        settings, count = self.settings, self.batch_size
        epoch, place = divmod(step, self.steps_per_epoch)
        if not self._order or self._order[0] != epoch:
            self._order = (
                epoch,
                np.random.default_rng([settings.seed, epoch, 1]).permutation(len(self.images)),
            )
        index = self._order[1][place * count :][:count, None]
        params = draw_params(count, self.padding, settings.jitter, settings.flips, generator)[:, None]
        if settings.all_turns:
            index, params = index.repeat(4, 1), params.repeat(1, 4, 1)
            params[..., 3] = torch.arange(4)
        else:
            rotated = round(settings.turned_share * count)
            params[:rotated, 0, 3] = 1 + torch.arange(rotated) % 3
        batch = {}
        if settings.cutout:
            batch["holes"] = torch.rand(*index.shape, 2, generator=generator)
        if settings.mixup:
            batch["lam"] = 1 - settings.mixup * torch.rand(index.shape, generator=generator) ** 1.5
            # Each row carries its partner, whose own row may go to another process.
            partners = rng.permutation(count)
            index, params = np.stack([index, index[partners]], 2), torch.stack([params, params[partners]], 2)
        labels = torch.from_numpy(self.images.labels[index])
        return batch | {"rows": self.feed.rows(torch.from_numpy(index)), "params": params, "labels": labels}

    def augmented(self, batch: Batch) -> Tensor:
        """The batch's normalised images [B * R, 3, H, W], at full size."""
        x = self.feed.augment(batch["rows"], batch["params"], batch.get("lam"))
        if "holes" not in batch:
            return x
        # A square around each hole's centre gets the mean colour.
        places = (torch.arange(x.shape[-1], device=x.device) + 0.5) / x.shape[-1]
        rows, columns = ((places - batch["holes"].reshape(-1, 2, 1)).abs() < self.settings.cutout / 2).unbind(
            1
        )
        return x.masked_fill_(rows[:, None, :, None] & columns[:, None, None], 0)

    def features(self, x: Tensor, phase: int, run: Function | None = None) -> Tensor:
        """The features of full-size images in this phase. `run` is as in `ImageFeed.features`."""
        with DenseSmallMaps() if phase and x.is_cpu else nullcontext():
            return self.feed.features(avg_pool2d(x, 2) if phase else x, run)

    def optimizers(self) -> list[Optimizer]:
        rate, on_gpu = self.settings.learning_rate, self.device.type == "cuda"
        if self.settings.optimizer == "sgd":
            return [SGD(self.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)]
        if self.settings.optimizer == "adamw":
            return [AdamW(self.parameters(), rate, weight_decay=_ADAMW_DECAY, fused=True, capturable=on_gpu)]
        # Muon rescales its weights, which is safe only where a normalisation follows each convolution.
        ours = self._model[0].backbone.adapter.scale_free
        filters = [p for p in self.parameters() if ours and p.ndim == 4]
        rest = [p for p in self.parameters() if not (ours and p.ndim == 4)]
        adamw = AdamW(rest, _ADAMW_RATE if ours else rate, fused=True, capturable=on_gpu)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        return [adamw, Muon(filters, rate, dtype=dtype)] if filters else [adamw]

    def rate(self, step: int) -> float:
        done = step / self.steps
        schedule = self.settings.schedule or ("steps" if self.settings.optimizer == "sgd" else "linear")
        if schedule == "steps":
            return 0.2 ** sum(done >= epoch / 200 for epoch in (60, 120, 160))
        falling = (1 + math.cos(math.pi * done)) / 2 if schedule == "cosine" else 1 - done
        return min((step + 1) / _WARM_UP_STEPS, falling)

    def validate(self) -> dict[str, float]:
        assert self.validation
        return self.validation(self._model[0])
