"""Pretraining, from data to a backbone."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hypermix_fast.common.files import StrPath
from hypermix_fast.common.progress import note
from hypermix_fast.data import DataSource
from hypermix_fast.data.images.identity import hashes_from_text, hashes_to_text
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.devices import DeviceName
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.sources import BackboneSource
from hypermix_fast.training.base_data import BaseData, first_honest
from hypermix_fast.training.distillation import DistillationObjective
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.loop import fit
from hypermix_fast.training.plan import Inputs, begin
from hypermix_fast.training.pretrain_settings import SHOTS, WAYS, PretrainSettings
from hypermix_fast.training.processes import join_world, seeded
from hypermix_fast.training.recipe import Recipe, Request, as_version_1_ran, first_network, open_teacher
from hypermix_fast.training.rotation import RotationObjective
from hypermix_fast.training.run import Callback, Record, Run
from hypermix_fast.training.validation import QUERIES, measure_features, store_thresholds

_VALIDATION_PER_CLASS = 50


def pretrain(
    data: DataSource,
    out: StrPath | None = None,
    *,
    preset: str = "quick",
    backbone: BackboneSource | None = None,
    teachers: Sequence[BackboneSource] | BackboneSource | None = None,
    image_size: int | None = None,
    device: DeviceName = "auto",
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> HyperMix:
    """Train a backbone on the training classes. Returns it with cosine prototypes as its head.

    Args:
        data: Labelled images, in any form that `open_split` takes.
        out: The folder for checkpoints, metrics and the model. With None, nothing is written.
        preset: "quick", "best", "record" or "paper". It gives the stages, and the defaults of `settings`.
        backbone: Any model or module to start from, which is copied. The default is a new ResNet-12, or the
            first of `teachers` if that is a ResNet-12 and you set neither `widths` nor `pooling`.
        teachers: One model or a list of them, in any form that `backbone` takes. The backbone then learns to
            match their joined features, with the settings of the preset's student.
        image_size: The side of the images. The default is the backbone's own, or else follows the data's.
        device: "auto", "cpu", "cuda", "cuda:N" or another torch device.
        resume: Continue the run in `out`, or start it if there is none.
        overwrite: Allow a folder that is not empty. Our old files there are replaced, and others stay.
        save_every: The steps between checkpoints. The default is a tenth of each stage.
        callback: A function that gets each metrics record as a dict.
        progress: Show progress on stderr.
        **settings: Fields of `PretrainSettings`, such as `epochs` or `seed`. docs/training.md lists them.
    """
    given = _listed(teachers)
    request = Request(preset, settings, image_size, backbone, given)
    options: dict[str, Any] = {"save_every": save_every, "callback": callback, "progress": progress}
    with (
        join_world(device) as world,
        Run(world, None, out, resume=resume, overwrite=overwrite, **options) as run,
    ):

        def plan(earlier: Record | None) -> tuple[Record, tuple[Inputs, Recipe]]:
            with seeded(request.seed, world.device):
                inputs = Inputs(data, [backbone, *given], request.seed, WAYS + 1, earlier)
            inputs.check_validation(WAYS, SHOTS)
            recipe = request.plan(inputs, earlier, _VALIDATION_PER_CLASS, run)
            return inputs.identity("pretrain", recipe.record()), (inputs, recipe)

        return pretrain_on(*begin(run, plan), run)


def _listed(teachers: Any) -> list[BackboneSource]:
    if teachers is None:
        return []
    return list(teachers) if isinstance(teachers, list | tuple) else [teachers]


def pretrain_on(inputs: Inputs, recipe: Recipe, run: Run) -> HyperMix:
    """Run the pretraining that `run` has begun. A stage that had finished is not repeated."""
    if run.finished:
        return run.result(HyperMix(inputs.backbone.to(run.world.device), "cosine"))
    *earlier, last = recipe.stages
    teachers = recipe.teachers
    if earlier:
        teachers = [_train_teacher(inputs, recipe, index, run) for index in range(len(earlier))]
        run.label = "student"
        note(f"Stage {len(recipe.stages)} of {len(recipe.stages)}: {run.label}", run.progress)
        inputs = _restarted(inputs, last, teachers[0], run)
    return _train_stage(inputs, last, teachers, run)


def _train_teacher(inputs: Inputs, recipe: Recipe, index: int, run: Run) -> Backbone:
    """Train a teacher in a run of its own, on the same splits. Its metrics become part of `run`'s."""
    settings, label = recipe.stages[index], f"teacher {index + 1}"
    inputs, alone = _restarted(inputs, settings, recipe.start, run), replace(recipe, stages=[settings])
    with run.stage(label, inputs.identity("pretrain", alone.record())) as stage:
        stage.label, state = label, ", finished already" if stage.finished else ""
        note(f"Stage {index + 1} of {len(recipe.stages)}: {label}{state}", run.progress)
        model = pretrain_on(inputs, alone, stage)
        if not run.checkpoint:
            run.records += stage.all_records()
    return open_teacher(model, model.backbone.image_size)


def _restarted(inputs: Inputs, settings: PretrainSettings, start: BackboneSource | None, run: Run) -> Inputs:
    """The same images, with the backbone that a separate call with these settings would start from."""
    inputs, size = copy.copy(inputs), inputs.backbone.image_size
    with seeded(settings.seed, run.world.device):
        inputs.start_from(first_network(settings, start), size)
    inputs.backbone = inputs.backbone.with_options(stages=1, mirror=settings.mirror)
    return inputs


def _train_stage(
    inputs: Inputs, settings: PretrainSettings, teachers: Sequence[Backbone], run: Run
) -> HyperMix:
    backbone = inputs.backbone.to(run.world.device)
    if not inputs.is_current:
        settings = as_version_1_ran(settings, backbone)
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
