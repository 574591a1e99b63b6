"""Pretraining, from data to a backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hypermix_fast.common.errors import check_choice
from hypermix_fast.common.files import StrPath
from hypermix_fast.data import DataSource
from hypermix_fast.data.images.identity import hashes_from_text, hashes_to_text
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.devices import DeviceName
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.sources import BackboneSource, open_backbone
from hypermix_fast.training.base_data import BaseData, first_honest
from hypermix_fast.training.distillation import DistillationObjective
from hypermix_fast.training.fields import as_record, refuse_unused, with_changes
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.loop import fit
from hypermix_fast.training.plan import Inputs, begin
from hypermix_fast.training.presets import PRESETS, STUDENT
from hypermix_fast.training.pretrain_settings import SHOTS, WAYS, PretrainSettings, can_halve, shift_in_pixels
from hypermix_fast.training.processes import join_world, seeded
from hypermix_fast.training.rotation import RotationObjective
from hypermix_fast.training.run import Callback, Record, Run, describe_backbone
from hypermix_fast.training.symmetry import MIRROR, ROTATION
from hypermix_fast.training.validation import QUERIES, measure_features, store_thresholds

_VALIDATION_PER_CLASS = 50
_ALL_ADAMW_RATE = 0.002  # for a network in which Muon has nothing to train


def pretrain(
    data: DataSource,
    out: StrPath | None = None,
    *,
    preset: str = "quick",
    backbone: BackboneSource | None = None,
    teachers: Sequence[BackboneSource] = (),
    image_size: int | None = None,
    device: DeviceName = "auto",
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> HyperMix:
    """Train a backbone to classify the training classes. Returns it with cosine prototypes as its head.

    Args:
        data: Labelled images, in any form that `open_split` takes.
        out: The folder for checkpoints, metrics and the model. With None, nothing is written.
        preset: "quick", "best" or "paper". It gives the defaults of `settings`.
        backbone: Any model or module to start from, which is copied. The default is a new ResNet-12.
        teachers: Models whose joined features the backbone learns to match, in place of the labels.
        image_size: The side of the images. The default is the backbone's own, or else the data's.
        device: "auto", "cpu", "cuda", "cuda:N" or another torch device.
        resume: Continue the run in `out`, or start it if there is none.
        overwrite: Allow a folder that is not empty. Our old files there are replaced, and others stay.
        save_every: The steps between checkpoints. The default is a tenth of the run.
        callback: A function that gets each metrics record as a dict.
        progress: Show progress on stderr.
        **settings: Fields of `PretrainSettings`, such as `epochs` or `seed`. docs/training.md lists them.
    """
    asked = pretrain_settings(preset, settings, bool(teachers))
    options: dict[str, Any] = {"save_every": save_every, "callback": callback, "progress": progress}
    with (
        join_world(device) as world,
        Run(world, None, out, resume=resume, overwrite=overwrite, **options) as run,
    ):

        def plan(earlier: Record | None) -> tuple[Record, tuple[Inputs, PretrainSettings, list[Backbone]]]:
            with seeded(asked.seed, world.device):
                source = ResNet12(asked.widths, asked.pooling) if backbone is None else backbone
                inputs = Inputs(data, source, image_size, asked.seed, WAYS + 1, earlier, teachers=teachers)
                size = inputs.backbone.image_size
                opened = [
                    open_backbone(t, None, size).float().with_options(stages=1, mirror=False)
                    for t in teachers
                ]
            inputs.check_validation(WAYS, SHOTS)
            inputs.keep_pixels(_VALIDATION_PER_CLASS, run.progress)
            chosen = settle(inputs, preset, settings, backbone is not None, run.progress, bool(teachers))
            record = as_record(chosen) | {"teachers": [describe_backbone(t) for t in opened] or None}
            return inputs.identity("pretrain", record), (inputs, chosen, opened)

        inputs, chosen, opened = begin(run, plan)
        return pretrain_on(inputs, chosen, run, opened)


def pretrain_settings(preset: str, changes: Mapping[str, Any], taught: bool = False) -> PretrainSettings:
    check_choice("the preset", preset, list(PRESETS))
    return with_changes(STUDENT if taught else PRESETS[preset], changes)


def settle(
    inputs: Inputs,
    preset: str,
    changes: Mapping[str, Any],
    has_backbone: bool,
    progress: bool,
    taught: bool = False,
) -> PretrainSettings:
    """The settings to run with. What the user did not set is fitted to the backbone and the data."""
    chosen, backbone = pretrain_settings(preset, changes, taught), inputs.backbone
    if inputs.is_current:
        refuse_unused(changes, pretrain_settings(preset, {}, taught), _unused(chosen, backbone, has_backbone))
        if _all_adamw(chosen, backbone) and "learning_rate" not in changes:
            chosen = replace(chosen, learning_rate=_ALL_ADAMW_RATE)
    if inputs.merges_classes(MIRROR, progress):
        chosen = replace(chosen, mirror=chosen.mirror and "mirror" in changes, flips=bool(chosen.flips))
    if chosen.all_turns and "all_turns" not in changes and inputs.merges_classes(ROTATION, progress):
        chosen = replace(chosen, all_turns=False)
    inputs.backbone = backbone.with_options(stages=1, mirror=chosen.mirror)
    return chosen


def _unused(settings: PretrainSettings, backbone: Backbone, has_backbone: bool) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if has_backbone:
        reasons |= dict.fromkeys(("widths", "pooling"), "the backbone that you gave is used as it is")
    if settings.all_turns and settings.turned_share:
        reasons["turned_share"] = "all_turns shows every image in all four rotations"
    if settings.small_share and not can_halve(backbone):
        reasons["small_share"] = "only a ResNet-12 at 32 px or more can start on images of half the size"
    if not shift_in_pixels(settings, backbone):
        reasons["reflect"] = "images are not padded when shift is 0"
    return reasons


def _all_adamw(settings: PretrainSettings, backbone: Backbone) -> bool:
    return settings.optimizer == "muon" and not backbone.adapter.scale_free


def pretrain_on(
    inputs: Inputs, settings: PretrainSettings, run: Run, teachers: Sequence[Backbone] = ()
) -> HyperMix:
    """Run the pretraining that `run` has begun."""
    backbone = inputs.backbone.to(run.world.device)
    if run.finished:
        return run.result(HyperMix(backbone, "cosine"))
    if not inputs.is_current and _all_adamw(settings, backbone):
        settings = replace(settings, learning_rate=_ALL_ADAMW_RATE)  # That version ignored the setting.
    if teachers:
        backbone.history = _joined_history([backbone, *teachers])
    choices = (
        BaseData(
            backbone, s.train, s.val and at_most(s.val, _VALIDATION_PER_CLASS), run.progress, spare=s.spare
        )
        for s in inputs.choices
    )
    data = first_honest(choices, SHOTS + QUERIES, learns=True, screen=inputs.is_current)
    inputs.note_split(data, run.progress)
    model = HyperMix(backbone, "cosine")
    with seeded(settings.seed, run.world.device):
        torch.set_rng_state(inputs.random_state)
        common = data.train, data.val, settings, run.progress
        objective = (
            DistillationObjective(model, teachers, *common) if teachers else RotationObjective(model, *common)
        )
    validation = fit(objective, run, settings.seed, validate_start=False)
    store_thresholds(model, measure_features(model, data, frozen=False))
    return run.finish(model, validation, data.train, data.val)


def _joined_history(backbones: Sequence[Backbone]) -> Record:
    """A student has learned from all that its teachers trained on, so the leak checks must know of it."""
    classes = [name for each in backbones for name in each.history.get("training_classes", ())]
    hashes = np.concatenate([hashes_from_text(each.history.get("training_images", "")) for each in backbones])
    return {"training_classes": list(dict.fromkeys(classes)), "training_images": hashes_to_text(hashes)}
