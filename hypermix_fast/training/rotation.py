"""Pretraining from labels: classify the base classes, and tell how each image was rotated."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from hypermix_fast.data import ImageSet
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.image_objective import ImageObjective
from hypermix_fast.training.objective import Batch
from hypermix_fast.training.pretrain_settings import PretrainSettings


class RotationObjective(ImageObjective):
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
        super().__init__(model, train, val, settings, progress)
        self.joint = bool(settings.turned_share) and not settings.all_turns
        self.classifier = nn.Linear(model.backbone.widths[-1], len(train.classes) * (4 if self.joint else 1))
        self.rotation = nn.Linear(len(train.classes), 4) if settings.all_turns else None
        self.to(self.device)

    def forward(self, batch: Batch, phase: int) -> Tensor:
        logits = self.classifier(self.features(self.augmented(batch), phase))
        labels, rotations = batch["labels"].flatten(0, 1), batch["params"][..., 3].flatten(0, 1).long()
        targets = 4 * labels + rotations if self.joint else labels
        if "lam" in batch:
            first, second = (_one_hot(column, logits.shape[1]) for column in targets.unbind(1))
            # With `all_turns`, both images of a pair have the same rotation.
            targets, rotations = second.lerp(first, batch["lam"].reshape(-1, 1)), rotations[:, 0]
        loss = cross_entropy(logits, targets, label_smoothing=self.settings.label_smoothing)
        if self.rotation is None:
            return loss
        return loss + binary_cross_entropy_with_logits(self.rotation(logits), _one_hot(rotations, 4))


def _one_hot(labels: Tensor, count: int) -> Tensor:
    """torch's own checks its input, and so may wait for the device."""
    return (labels[:, None] == torch.arange(count, device=labels.device)).float()
