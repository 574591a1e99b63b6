"""The loss of meta-training: cross-entropy on episodes (Eq. 6), with optional mixes and outlier losses."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.optim import SGD, AdamW, Optimizer

from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import EpisodeSampler
from hypermix_fast.models.devices import use_bf16
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.ops import class_logits, episode_loss, episode_mixup, softmax_max
from hypermix_fast.ops.mixing import MixPlan, plan_identity, plan_ooe_mix, plan_param_mix, with_outliers
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.objective import Batch, ImageFeed, Objective, crop_padding, draw_params
from hypermix_fast.training.settings import TrainSettings
from hypermix_fast.training.validation import Validation

_JITTER = 0.4
# AdamW moves every weight by about the learning rate. That is too far for a pretrained backbone, and too
# little for the head's scale and offset.
_BACKBONE_RATE, _SCALAR_RATE = 0.05, 15.0


def episode_sampler(images: ImageSet, settings: TrainSettings) -> EpisodeSampler:
    """Episodes have as many outliers as queries, if the method uses images from outside the episode."""
    uses_outliers = settings.exposes_outliers or "ooemix" in settings.parts
    return EpisodeSampler(
        images.labels,
        n_way=settings.n_way,
        n_shot=settings.n_shot,
        n_query=settings.n_query,
        n_unknown=settings.n_way * settings.n_query * uses_outliers,
        class_names=images.classes,
    )


class MetaObjective(Objective):
    """An episode's pool is its support set, its queries, then images from outside the episode.

    One `episode_mixup` call adds the mixes: the result is the support set and its mixes, the queries and
    their mixes, and then the outliers.
    """

    labels: Tensor

    def __init__(self, model: HyperMix, data: BaseData, settings: TrainSettings) -> None:
        super().__init__()
        self.head, self.settings, self.parts = model.head, settings, settings.parts
        self.device = device = model.backbone.mean.device
        # BatchNorm stays in eval mode, or a query's answer would depend on the others in its batch.
        model.eval().backbone.requires_grad_(settings.finetune)
        self.head.train()
        self.backbone = model.backbone if settings.finetune else None
        self._model = (model,)  # Not a submodule: a frozen backbone stays out of checkpoints.
        self.data, self.batch_size = data, settings.episodes_per_step
        self.steps = settings.steps if any(p.requires_grad for p in self.parameters()) else 0
        self.capturable = self.head.capturable and (
            settings.mix_space == "feature" or model.backbone.adapter.capturable
        )

        # On a CPU the default head's matrix products are most of a step. Its outputs stay in float32.
        self.bf16_head = (
            type(self.head) is ResidualHead and device.type == "cpu" and use_bf16(settings.precision, device)
        )

        ways, unknown = settings.n_way, self.head.has_unknown_logit
        self.n_support, self.n_queries = ways * settings.n_shot, ways * settings.n_query
        self.sampler, self.exposes = episode_sampler(data.train, settings), settings.exposes_outliers
        self.n_outliers = self.sampler.n_unknown
        self.validation = data.val and Validation(data.val, ways, settings.n_shot)
        self.validations = 8 if data.val else 0
        labels = torch.cat(
            [torch.eye(ways).repeat_interleave(k, 0) for k in (settings.n_shot, settings.n_query)]
        )
        self.register_buffer(
            "labels", with_outliers(labels, self.n_outliers, unknown).to(device), persistent=False
        )

    @cached_property
    def feed(self) -> ImageFeed:
        total = self.steps * self.batch_size * len(self.labels)
        bf16 = use_bf16(self.settings.precision, self.device)
        return ImageFeed(self.data.pixels, self._model[0].backbone, bf16=bf16, total_images=total)

    @cached_property
    def features(self) -> Tensor:
        return torch.from_numpy(self.data.train_features).to(self.device)

    def load(self) -> object:
        return self.feed if self.settings.mix_space == "input" else self.features

    def draw(self, step: int, rng: np.random.Generator, generator: Generator) -> Batch:
        count, settings = self.batch_size, self.settings
        episodes = self.sampler.sample(count, rng)
        pool = torch.from_numpy(np.concatenate([episodes.support.reshape(count, -1), episodes.queries], 1))
        batch = {"rows": pool}
        if settings.mix_space == "input":
            padding = crop_padding(self.data.backbone.image_size)
            params = draw_params(pool.numel(), padding, _JITTER, settings.flips, generator)
            batch = {"rows": self.feed.rows(pool), "params": params.view(*pool.shape, -1)}
        if self.parts & {"parammix", "ooemix"}:
            batch |= self._plan(generator)._asdict()
        return batch

    def _plan(self, generator: Generator) -> MixPlan:
        count, support, queries, settings = self.batch_size, self.n_support, self.n_queries, self.settings
        plans = [
            plan_param_mix(count, support, settings.param_mix, generator)
            if "parammix" in self.parts
            else plan_identity(count, support),
            plan_ooe_mix(count, queries, self.n_outliers, settings.ooe_mix, generator)
            if "ooemix" in self.parts
            else plan_identity(count, queries),
            plan_identity(count, self.n_outliers if self.exposes else 0),
        ]
        starts = 0, support, support + queries
        moved = [
            (first + start, second + start, lam)
            for (first, second, lam), start in zip(plans, starts, strict=True)
        ]
        return MixPlan(*(torch.cat(pieces, 1) for pieces in zip(*moved, strict=True)))

    def forward(self, batch: Batch, phase: int) -> Tensor:
        count, backend = len(batch["rows"]), self.settings.backend
        if "params" in batch:
            x = (
                self.feed.augment(batch["rows"], batch["params"])
                .permute(0, 2, 3, 1)
                .unflatten(0, (count, -1))
            )
        else:
            x = torch.nn.functional.embedding(batch["rows"], self.features)
        y = self.labels.expand(count, -1, -1)
        if "lam" in batch:
            x, y = episode_mixup(x, y, batch["first"], batch["second"], batch["lam"], backend=backend)
        if "params" in batch:
            x = self.feed.features(x.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, (count, -1))

        support = self.n_support * (2 if "parammix" in self.parts else 1)
        with torch.autocast("cpu", torch.bfloat16) if self.bf16_head else nullcontext():
            codes, vectors = self.head.codes(x[:, :support]), self.head.queries(x[:, support:])
        labels, targets = y[:, :support, : self.settings.n_way], y[:, support:]
        if self.head.averages_codes and "oec" not in self.parts:
            unit = self.head.unit_weights
            return self._mean(episode_loss(codes, labels, vectors, targets, normalize=unit, backend=backend))
        logits = class_logits(vectors, self.head.weights(codes, labels, backend))
        scored = torch.nn.functional.pad(logits, (0, 1)) if self.head.has_unknown_logit else logits
        loss = self._mean(-(targets * scored.log_softmax(-1)).sum(-1))
        return loss + self._outlier_classification(logits) if "oec" in self.parts else loss

    def _mean(self, losses: Tensor) -> Tensor:
        """`losses` [E, Q] are those of the queries, then of their mixes, then of the exposed outliers."""
        inside = losses.shape[1] - (self.n_outliers if self.exposes else 0)
        loss = losses[:, :inside].mean()
        if self.head.has_unknown_logit or "oe" in self.parts:
            loss = loss + self.settings.outlier_weight * losses[:, inside:].mean()
        return loss

    def _outlier_classification(self, logits: Tensor) -> Tensor:
        """Eq. 18, written with sigmoid(log p) = p / (1 + p) for the top probability p."""
        top = softmax_max(logits, backend=self.settings.backend)[0]
        known, outliers = top[:, : self.n_queries], top[:, -self.n_outliers :]
        return known.reciprocal().log1p().mean() + outliers.log1p().mean()

    def optimizers(self) -> list[Optimizer]:
        rate = self.settings.learning_rate
        if self.settings.optimizer == "sgd":
            return [SGD(self.parameters(), rate, momentum=0.9, fused=True)]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.head.parameters() if p.ndim]},
            {"params": [p for p in self.head.parameters() if not p.ndim], "lr": rate * _SCALAR_RATE},
            {
                "params": list(self.backbone.parameters() if self.backbone else []),
                "lr": rate * _BACKBONE_RATE,
            },
        ]
        return [AdamW(groups, rate, weight_decay=0, fused=True, capturable=self.device.type == "cuda")]

    def rate(self, step: int) -> float:
        return 1.0 if self.settings.optimizer == "sgd" else 1 - step / self.steps

    def validate(self) -> dict[str, float]:
        assert self.validation
        return self.validation(self._model[0], None if self.settings.finetune else self.data.val_features)
