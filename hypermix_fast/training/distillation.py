"""Pretraining from teachers: one network learns to match the joined features of several."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate

from hypermix_fast.data import ImageSet
from hypermix_fast.engines.speedups.cpu_bf16 import CpuKernels
from hypermix_fast.engines.speedups.half import half_copy
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.copies import eval_view
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.holdout import spread_rows
from hypermix_fast.training.image_objective import ImageObjective
from hypermix_fast.training.objective import Batch
from hypermix_fast.training.pretrain_settings import PretrainSettings

_FIT_IMAGES = 4096  # for the whitening and the projector's start
_RIDGE = 0.01  # times the mean eigenvalue
_PROJECTOR_RMS = 0.1
_CPU_PIXELS = 2**17  # A teacher is faster on a part of the batch that stays in the cache.


class Teacher:
    """A frozen backbone that takes the student's input. It is no module, so checkpoints and DDP skip it."""

    def __init__(self, backbone: Backbone, student: Backbone, bf16: bool) -> None:
        self.device = student.mean.device
        backbone = eval_view(backbone).to(self.device)
        half = half_copy(backbone, "bf16") if bf16 else None
        self.backbone, self.autocast = half or backbone, bf16 and half is None
        self.dtype = torch.bfloat16 if half else torch.float32
        self.kernels = CpuKernels(half) if half and self.device.type == "cpu" else nullcontext()
        self.scale = (student.std / backbone.std).view(3, 1, 1)
        self.shift = ((student.mean - backbone.mean) / backbone.std).view(3, 1, 1)
        self.same_input = all(
            backbone.preprocessing()[key] == student.preprocessing()[key]
            for key in ("image_size", "mean", "std")
        )
        self.head = ResidualHead(backbone.widths).to(self.device)  # Only its whitening is used.

    def features(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return self._features(x)
        with self.kernels:
            parts = x.split(max(8, _CPU_PIXELS // self.backbone.image_size**2))
            return torch.cat([self._features(part) for part in parts])

    def _features(self, x: Tensor) -> Tensor:
        if not self.same_input:
            x = x * self.scale + self.shift
            x = interpolate(x, self.backbone.image_size, mode="bicubic", antialias=True)
        with torch.autocast(self.device.type, torch.bfloat16, self.autocast, cache_enabled=False):
            return self.backbone.features(x.to(self.dtype)).float()


class DistillationObjective(ImageObjective):
    """Minus the cosine between a projection of the student's features and the teachers' features, joined.

    Each teacher's features are whitened and of unit length, so all teachers count equally.
    """

    centre: Tensor

    def __init__(
        self,
        model: HyperMix,
        teachers: Sequence[Backbone],
        train: ImageSet,
        val: ImageSet | None,
        settings: PretrainSettings,
        progress: bool = False,
    ) -> None:
        super().__init__(model, train, val, settings, progress)
        self.teachers = [Teacher(teacher, model.backbone, self.bf16) for teacher in teachers]
        self.capturable &= all(teacher.adapter.capturable for teacher in teachers)
        self._targets = self.feed.compiled(self.targets) if self.capturable else self.targets
        width = model.backbone.widths[-1]
        self.projector = nn.Linear(width, sum(teacher.head.dim for teacher in self.teachers))
        self.register_buffer("centre", torch.zeros(width))
        self.to(self.device)
        self._fit_start()

    def targets(self, x: Tensor) -> Tensor:
        return torch.cat([teacher.head.whitened(teacher.features(x)) for teacher in self.teachers], 1)

    def forward(self, batch: Batch, phase: int) -> Tensor:
        x = self.augmented(batch)
        with torch.no_grad():
            targets = self._targets(x)
        return -cosine_similarity(self.projector(self.features(x, phase) - self.centre), targets).mean()

    @torch.no_grad()
    def _fit_start(self) -> None:
        """Fit the teachers' whitening, and then the projector, to some unaugmented training images."""
        rows = spread_rows(self.images, max(2, _FIT_IMAGES // len(self.images.classes)))
        # Shuffled, because the student's BatchNorm uses each batch's statistics, as it will in training.
        rows = np.random.default_rng(0).permutation(rows)
        backbone, found = self.feed.backbone, []
        for index in torch.from_numpy(rows).tensor_split(max(1, len(rows) // self.batch_size)):
            x = backbone.normalize(self.feed.pixels[index].to(self.device))
            own = self.features(x, self.phase(0), backbone.features)
            found.append([own, *(teacher.features(x) for teacher in self.teachers)])
        own, *theirs = (torch.cat(parts) for parts in zip(*found, strict=True))
        targets = []
        for teacher, features in zip(self.teachers, theirs, strict=True):
            teacher.head.whiten(features, torch.from_numpy(self.images.labels[rows]))
            targets.append(teacher.head.whitened(features))
        self._fit_projector(own.cpu().double(), torch.cat(targets, 1).cpu().double())

    def _fit_projector(self, features: Tensor, targets: Tensor) -> None:
        """Ridge regression. A random projector would send gradients that undo a trained student."""
        centred = features - features.mean(0)
        gram = centred.T @ centred
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(gram, centred.T @ targets).T
        # The loss ignores this scale. Weights that are no larger than AdamW's steps would soon be lost.
        scale = _PROJECTOR_RMS / weight.square().mean().sqrt().clamp_min(1e-12)
        self.centre.copy_(features.mean(0))
        self.projector.weight.copy_(scale * weight)
        self.projector.bias.copy_(scale * targets.mean(0))
