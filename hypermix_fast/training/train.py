"""Meta-training, from data and a backbone to a model."""

from dataclasses import asdict
from typing import Any

import torch

from hypermix_fast.common.errors import check_range
from hypermix_fast.common.files import StrPath
from hypermix_fast.data import DataSource, open_training
from hypermix_fast.models.devices import DeviceName
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.sources import BackboneSource, open_backbone, trained_classes
from hypermix_fast.training.loop import fit
from hypermix_fast.training.meta import BaseData, MetaObjective
from hypermix_fast.training.processes import join_world, seeded
from hypermix_fast.training.run import Callback, Run, describe_inputs
from hypermix_fast.training.settings import TrainSettings, train_settings
from hypermix_fast.training.validation import at_most

_WHITENING_PER_CLASS = 150
VALIDATION_PER_CLASS = 150


def train(
    data: DataSource,
    backbone: BackboneSource,
    out: StrPath | None = None,
    *,
    preset: str = "default",
    image_size: int | None = None,
    device: DeviceName = "auto",
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> HyperMix:
    """Meta-train a head on `backbone`: "resnet12", "timm:NAME", a path, or a module, which is copied.

    `settings` are fields of `TrainSettings`, such as `steps`, `method`, `n_way` or `finetune`. Returns the
    state that was best on the validation classes, and saves it in `out`. `callback` gets each metrics record.
    """
    seed = settings.get("seed", 0)
    check_range("the seed", seed, 0, 2**62)
    with join_world(device) as world, seeded(seed, world.device):
        seen = trained_classes(backbone)
        base, val = open_training(data, seed, max(5, settings.get("n_way", 5)) + 1, seen)
        assert val is not None
        opened = open_backbone(backbone, image_size, base.native_size)
        chosen = train_settings(preset, opened.image_size, settings)
        stages = chosen.stages or (
            opened.adapter.transfer_stages(opened.network) if chosen.head == "residual" else 1
        )
        mirror = opened.mirror if chosen.mirror is None else chosen.mirror
        opened = opened.with_options(stages=stages, mirror=mirror).to(world.device)

        identity = {"command": "train", **asdict(chosen), **describe_inputs(opened, base, val)}
        options: dict[str, Any] = {"save_every": save_every, "callback": callback, "progress": progress}
        with Run(
            world, identity, out, resume=resume, overwrite=overwrite, earlier_classes=seen, **options
        ) as run:
            enough = 2 * (chosen.n_shot + chosen.n_query)
            base = at_most(base, chosen.images_per_class and max(chosen.images_per_class, enough))
            val = at_most(val, max(VALIDATION_PER_CLASS, enough))
            return meta_train(BaseData(opened, base, val, run.progress, chosen.precision), chosen, run)


def meta_train(data: BaseData, settings: TrainSettings, run: Run) -> HyperMix:
    with seeded(settings.seed, run.world.device):
        model = HyperMix(data.backbone, settings.head, settings.score)
    if run.finished:
        return run.result(model)
    objective = MetaObjective(model, data, settings)
    if isinstance(model.head, ResidualHead) and not run.checkpoint:
        cached = settings.mix_space == "feature"
        images = data.train if cached else at_most(data.train, _WHITENING_PER_CLASS)
        features = data.train_features if cached else data.embed(images, data.precision)
        model.head.whiten(torch.from_numpy(features), torch.from_numpy(images.labels), settings.shrinkage)
    validation = fit(objective, run, settings.seed, validate_start=True)
    objective.validation.store_thresholds(model, None if settings.finetune else data.val_features)
    return run.finish(model, validation, data.train, data.val)
