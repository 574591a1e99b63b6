"""Meta-training, from data and a backbone to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.progress import note
from hypermix_fast.data import DataSource
from hypermix_fast.data.episodes import Indices
from hypermix_fast.models.backbone import Backbone, is_published
from hypermix_fast.models.config import read_config
from hypermix_fast.models.devices import DeviceName
from hypermix_fast.models.heads import Head, ResidualHead, head_class, head_name, make_head
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.sources import BackboneSource
from hypermix_fast.training.base_data import BaseData, first_honest
from hypermix_fast.training.comparison import gains, objection
from hypermix_fast.training.fields import as_record, refuse_unused, with_changes
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.loop import fit
from hypermix_fast.training.meta import MetaObjective, episode_sampler
from hypermix_fast.training.meta_data import (
    base_data,
    fills_episodes,
    fit_episodes,
    validation_per_class,
)
from hypermix_fast.training.plan import Inputs, begin
from hypermix_fast.training.pretrain import pretrain_on
from hypermix_fast.training.pretrain_settings import WAYS
from hypermix_fast.training.processes import join_world, seeded
from hypermix_fast.training.recipe import Recipe, Request
from hypermix_fast.training.run import Callback, Record, Run, weights_digest
from hypermix_fast.training.settings import TUNED, TrainSettings, train_settings, unused_settings
from hypermix_fast.training.symmetry import MIRROR
from hypermix_fast.training.tuning import STRENGTHS, WEIGHTS, tune
from hypermix_fast.training.validation import QUERIES, measure_features, store_thresholds

_WHITENING_PER_CLASS = 150
_PRETRAINING = "pretraining"  # the name of that stage
_SHARED_WITH_PRETRAINING = ("seed", "precision", "mirror", "flips")
_NO_VALIDATION = (
    "there are too few classes or images to hold some out and check that training helps, and on a few "
    "classes it usually hurts. Training needs nine classes, three of them new to the backbone"
)

_Plan = tuple[Inputs, TrainSettings, Recipe | None]


def train(
    data: DataSource,
    backbone: BackboneSource | None = None,
    out: StrPath | None = None,
    *,
    preset: str = "default",
    pretraining: Mapping[str, Any] | None = None,
    image_size: int | None = None,
    device: DeviceName = "auto",
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> HyperMix:
    """Meta-train a head on a backbone. Returns the state that was best on the validation classes.

    Unless you choose `head`, `stages`, `finetune` or the paper's preset, it returns the model that you gave
    when it cannot show that training helps. `model.history["validation"]["untrained"]` then says why.

    Args:
        data: Labelled images, in any form that `open_split` takes.
        backbone: A model folder, "timm:NAME", "hf:NAME", a checkpoint file, "resnet12", or any model or
            module, which is copied. With None, a ResNet-12 is pretrained first.
        out: The folder for checkpoints, metrics and the model. With None, nothing is written.
        preset: "default" or "paper". It gives the defaults of `settings`.
        pretraining: With no backbone, the preset and settings of `pretrain`, such as `{"epochs": 10}`.
        image_size: The side of the images. The default is the backbone's own, or else the data's.
        device: "auto", "cpu", "cuda", "cuda:N" or another torch device.
        resume: Continue the run in `out`, or start it if there is none.
        overwrite: Allow a folder that is not empty. Our old files there are replaced, and others stay.
        save_every: The steps between checkpoints. The default is a tenth of the run.
        callback: A function that gets each metrics record as a dict.
        progress: Show progress on stderr.
        **settings: Fields of `TrainSettings`, such as `head` or `steps`. docs/training.md lists them.
    """
    asked = train_settings(preset, 32, settings)  # Only a few defaults depend on the image size.
    if backbone is not None and pretraining:
        raise InputError("pretraining settings would have no effect, because a backbone is given")
    if not isinstance(pretraining, Mapping | None):
        raise InputError(f"pretraining must be a dict of pretrain's settings, not {pretraining!r}")
    guarded = preset == "default" and not settings.keys() & {"head", "stages"} and not asked.finetune
    shared = {name: value for name in _SHARED_WITH_PRETRAINING if (value := settings.get(name)) is not None}
    first_changes = shared | dict(pretraining or {})
    request = Request(
        first_changes.pop("preset", "paper" if preset == "paper" else "quick"), first_changes, image_size
    )
    options: dict[str, Any] = {"save_every": save_every, "callback": callback, "progress": progress}
    with (
        join_world(device) as world,
        Run(world, None, out, resume=resume, overwrite=overwrite, **options) as run,
    ):

        def plan(earlier: Record | None) -> tuple[Record, _Plan]:
            lenient = guarded and not settings.keys() & {"n_way", "n_shot", "n_query"}
            with seeded(asked.seed, world.device):
                min_classes = max(WAYS, asked.n_way) + 1
                inputs = Inputs(data, [backbone], asked.seed, min_classes, earlier, lenient)
                if backbone is not None:
                    inputs.start_from(backbone, image_size)
            sizes: dict[str, int] = {}
            if lenient and inputs.is_current:
                inputs.choices, sizes = fit_episodes(inputs.choices, asked)
            else:
                _check_sizes(inputs, asked)
            first = None
            if backbone is None:
                resumed = earlier.get("pretraining") if earlier else run.earlier_stage(_PRETRAINING)
                first = request.plan(inputs, resumed, validation_per_class(asked), run)
            chosen = _settle(inputs, preset, settings | sizes, run.progress)
            for name, neutral in TUNED.items():
                if earlier and earlier[name] == neutral and getattr(chosen, name) is None:
                    chosen = with_changes(chosen, {name: neutral})  # The run may be older than the setting.
            record = _record(chosen) | {"pretraining": first and first.record()}
            record["guarded"] = guarded and inputs.is_current
            return inputs.identity("train", record), (inputs, chosen, first)

        inputs, chosen, first = begin(run, plan)
        if first:
            _pretrain_first(inputs, first, run)
        return _train_head(inputs, chosen, run, guarded and inputs.is_current)


def _train_head(inputs: Inputs, settings: TrainSettings, run: Run, guarded: bool) -> HyperMix:
    """If `guarded`, the result is the model as it was given, unless validation shows that training helps."""
    backbone = inputs.backbone.to(run.world.device)
    untrained = inputs.start.to(run.world.device)
    untrained.score = settings.score or untrained.score
    if run.finished:
        assert run.folder
        gave_up = "untrained" in read_config(run.folder, "model")["history"]["validation"]
        return run.result(untrained if gave_up else new_model(backbone, settings))
    if guarded and inputs.choices[0].val is None:
        return _finish_untrained(untrained, _NO_VALIDATION, run)
    learns = head_class(settings.head).whitens or bool(settings.steps and _trains(inputs, settings))
    choices = (
        base_data(backbone, splits, settings, run.progress, needs_spare=learns and inputs.is_current)
        for splits in inputs.choices
    )
    data = first_honest(choices, settings.n_shot + QUERIES, learns=learns, screen=inputs.is_current)
    if guarded and data.val is None:
        return _finish_untrained(untrained, _NO_VALIDATION, run)
    inputs.note_split(data, run.progress)
    model, validation = _fit_head(data, settings, run)
    # A published backbone is hard to beat once `predict` adapts it. One from `pretrain` gains from whitening.
    if guarded and is_published(backbone):
        measured = measure_features(model, data, frozen=True, early=True)
        validation["gain"] = gains(model, untrained, measured, settings.n_shot)
        # A validation split of other classes says that the model is meant for new ones.
        for_new_classes = inputs.given.offered and data.train.classes == inputs.given.train.classes
        if reason := objection(validation["gain"], for_new_classes):
            return _finish_untrained(untrained, reason, run, gain=validation["gain"])
    return run.finish(model, validation, data.train, data.val)


def _finish_untrained(model: HyperMix, reason: str, run: Run, **figures: Any) -> HyperMix:
    if not model.history.get("training_classes"):
        model.history |= {"training_images": ""}
    return run.finish(model, {"start": None, "best": None, "untrained": reason, **figures}, None, None)


def _check_sizes(inputs: Inputs, settings: TrainSettings) -> None:
    """Refuse too few classes, or classes that are too small, before any image is decoded."""
    episode_sampler(inputs.given.train, settings)
    inputs.check_validation(settings.n_way, settings.n_shot)
    inputs.choices = [splits for splits in inputs.choices if fills_episodes(splits.train, settings)]


def _settle(inputs: Inputs, preset: str, changes: Mapping[str, Any], progress: bool) -> TrainSettings:
    """The settings to run with. The backbone gets its stages and its mirror averaging."""
    backbone = inputs.backbone
    chosen = train_settings(preset, backbone.image_size, changes)
    if isinstance(chosen.head, Head):
        stages = len(chosen.head.widths)
    elif head_class(chosen.head).joins_stages:
        stages = max(backbone.stages, backbone.adapter.transfer_stages(backbone.network))
    else:
        stages = 1
    mirror = backbone.mirror if chosen.mirror is None else chosen.mirror
    flips_by_default = chosen.flips is None and chosen.mix_space == "input"
    if ((mirror and chosen.mirror is None) or flips_by_default) and inputs.merges_classes(MIRROR, progress):
        mirror, chosen = bool(chosen.mirror), replace(chosen, flips=bool(chosen.flips))
    inputs.backbone = backbone.with_options(stages=chosen.stages or stages, mirror=mirror)
    if inputs.is_current:
        defaults = train_settings(preset, backbone.image_size, {})
        refuse_unused(changes, defaults, unused_settings(chosen, _trains(inputs, chosen)))
    return chosen


def _trains(inputs: Inputs, settings: TrainSettings) -> bool:
    """Whether there are any parameters for the steps to change."""
    head = new_model(inputs.backbone, settings).head
    return settings.finetune or any(parameter.requires_grad for parameter in head.parameters())


def _record(settings: TrainSettings) -> Record:
    record = as_record(settings) | {"head": head_name(settings.head)}
    if isinstance(settings.head, Head):
        record["head_weights"] = weights_digest(settings.head)
    return record


def _pretrain_first(inputs: Inputs, recipe: Recipe, run: Run) -> None:
    """Pretrain the backbone of `inputs`, in a run of its own that resumes like any other."""
    later = inputs.backbone
    inputs.backbone = later.with_options(stages=1, mirror=recipe.stages[-1].mirror)
    if run.finished:
        inputs.start = HyperMix(inputs.backbone, "cosine")  # The saved weights will fill it.
    else:
        note("Pretraining a ResNet-12", run.progress)
        with run.stage(_PRETRAINING, inputs.identity("pretrain", recipe.record())) as stage:
            inputs.start = pretrain_on(inputs, recipe, stage)
    inputs.backbone = inputs.start.backbone.with_options(stages=later.stages, mirror=later.mirror)


def new_model(backbone: Backbone, settings: TrainSettings) -> HyperMix:
    with seeded(settings.seed, backbone.mean.device):
        head = make_head(settings.head, backbone.widths).to(backbone.mean.device)
    return HyperMix(backbone, head, settings.score)


def meta_train(data: BaseData, settings: TrainSettings, run: Run) -> HyperMix:
    """Run the meta-training that `run` has begun."""
    if run.finished:
        return run.result(new_model(data.backbone, settings))
    model, validation = _fit_head(data, settings, run)
    return run.finish(model, validation, data.train, data.val)


def _fit_head(data: BaseData, settings: TrainSettings, run: Run) -> tuple[HyperMix, Record]:
    """The trained model and its validation figures."""
    model = new_model(data.backbone, settings)
    head = model.head
    if isinstance(head, ResidualHead):
        head.correction = None  # Training images are near their own class, so it is added only afterwards.
    objective = MetaObjective(model, data, settings)
    base = cache(partial(_base_features, data, settings))
    if head.whitens and not run.checkpoint:
        features, labels = base()
        head.whiten(torch.from_numpy(features), torch.from_numpy(labels), settings.shrinkage)
    strengths, weights = _candidates(settings, validates=data.val is not None)
    # A strength of 0 is the start, so then the start need not compete with the trained states.
    validation = fit(objective, run, settings.seed, validate_start=True, keep_start=list(strengths) == [1])
    measured = measure_features(model, data, frozen=not settings.finetune)
    if [*strengths, *weights] != [1, 0]:
        if settings.finetune:
            base.cache_clear()
        check = objective.validation or None
        validation["tuned"] = tune(model, base(), check, measured.get("features"), strengths, weights)
        if check:
            step = validation["best"]["step"] if validation["tuned"]["strength"] else 0
            figures = {name: validation["tuned"].pop(name) for name in ("accuracy", "auroc")}
            validation["best"] = {"step": step, **figures}
    store_thresholds(model, measured)
    return model, validation


def _candidates(settings: TrainSettings, validates: bool) -> tuple[Sequence[float], Sequence[float]]:
    """The strengths and the weights of the base correction that `tune` may choose from."""
    # A subclass may have no hypernetwork, or rely on the width of the vectors, which the correction changes.
    if head_class(settings.head) is not ResidualHead:
        return [1.0], [0.0]
    starts_at_zero = settings.steps and not settings.finetune and not isinstance(settings.head, Head)
    strengths, weights = STRENGTHS if validates and starts_at_zero else [1.0], WEIGHTS if validates else [0.0]
    return (
        strengths if settings.strength is None else [settings.strength],
        weights if settings.base_correction is None else [settings.base_correction],
    )


def _base_features(data: BaseData, settings: TrainSettings) -> tuple[Floats, Indices]:
    if settings.mix_space == "feature":
        return data.train_features, data.train.labels
    images = at_most(data.train, _WHITENING_PER_CLASS)
    return data.embed(images, data.precision), images.labels
