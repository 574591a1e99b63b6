"""Pretraining, from data to a backbone."""

from dataclasses import asdict
from typing import Any

from hypermix_fast.common.errors import check_choice
from hypermix_fast.common.files import StrPath
from hypermix_fast.data import DataSource, open_training
from hypermix_fast.models.devices import DeviceName
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.sources import BackboneSource, open_backbone, trained_classes
from hypermix_fast.training.loop import fit
from hypermix_fast.training.processes import join_world, seeded
from hypermix_fast.training.rotation import PRESETS, RotationObjective
from hypermix_fast.training.run import Callback, Run, describe_inputs
from hypermix_fast.training.settings import with_changes
from hypermix_fast.training.validation import at_most

_VALIDATION_PER_CLASS = 50


def pretrain(
    data: DataSource,
    out: StrPath | None = None,
    *,
    preset: str = "quick",
    backbone: BackboneSource | None = None,
    image_size: int | None = None,
    device: DeviceName = "auto",
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> HyperMix:
    """Train the preset's ResNet-12 from random weights, or a copy of `backbone`, on the training classes.

    `settings` are fields of `PretrainSettings`, such as `epochs` or `seed`. Returns the backbone with cosine
    prototypes, ready for `train`, and saves it in `out`. `callback` gets each metrics record.
    """
    check_choice("the preset", preset, PRESETS)
    chosen = with_changes(PRESETS[preset], settings)
    with join_world(device) as world, seeded(chosen.seed, world.device):
        seen = trained_classes(backbone)
        base, val = open_training(data, chosen.seed, seen=seen)
        assert val is not None
        source = ResNet12(chosen.widths, chosen.pooling) if backbone is None else backbone
        opened = open_backbone(source, image_size, base.native_size).with_options(
            stages=1, mirror=chosen.mirror
        )
        identity = {"command": "pretrain", **asdict(chosen), **describe_inputs(opened, base, val)}
        options: dict[str, Any] = {"save_every": save_every, "callback": callback, "progress": progress}
        with Run(
            world, identity, out, resume=resume, overwrite=overwrite, earlier_classes=seen, **options
        ) as run:
            model = HyperMix(opened, "cosine").to(world.device)
            if run.finished:
                return run.result(model)
            objective = RotationObjective(
                model, base, at_most(val, _VALIDATION_PER_CLASS), chosen, run.progress
            )
            return run.finish(model, fit(objective, run, chosen.seed, validate_start=False), base, val)
