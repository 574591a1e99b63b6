"""From a preset and the user's changes to the settings of each stage of pretraining."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypermix_fast.common.errors import check_choice
from hypermix_fast.engines.speedups.half import network_kind
from hypermix_fast.models.backbone import Backbone, is_cifar_sized
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.sources import BackboneSource, open_backbone
from hypermix_fast.training import presets
from hypermix_fast.training.fields import as_record, refuse_unused, with_changes
from hypermix_fast.training.plan import Inputs
from hypermix_fast.training.presets import PRESETS, Preset
from hypermix_fast.training.pretrain_settings import MIN_EPOCHS, PretrainSettings, can_halve, shift_in_pixels
from hypermix_fast.training.processes import seeded
from hypermix_fast.training.run import Record, Run, describe_backbone
from hypermix_fast.training.symmetry import MIRROR, ROTATION

_USUAL_RATES = {"sgd": 0.1, "muon": 0.08, "adamw": 0.002}
_LAYOUT = ("widths", "pooling")


@dataclass(frozen=True)
class Recipe:
    """What a run trains. Of several stages, the last is a student of the others."""

    stages: Sequence[PretrainSettings]
    start: BackboneSource | None = None  # what each stage but that student starts from, if not a new network
    teachers: Sequence[Backbone] = ()  # those that the user gave
    presets: int = presets.VERSION

    def record(self) -> Record:
        """Its part of the run's identity. A teacher that is yet to be trained is known by its settings."""
        teachers = [*map(as_record, self.stages[:-1]), *map(describe_backbone, self.teachers)]
        return as_record(self.stages[-1]) | {"teachers": teachers or None, "presets": self.presets}


class Request:
    """The pretraining that a call asks for. Its settings are checked before any data is opened."""

    def __init__(
        self,
        preset: str,
        changes: Mapping[str, Any],
        image_size: int | None,
        backbone: BackboneSource | None = None,
        teachers: Sequence[BackboneSource] = (),
    ) -> None:
        check_choice("the preset", preset, list(PRESETS))
        checked = with_changes(PretrainSettings(), changes)
        self.changes, self.seed = {name: getattr(checked, name) for name in changes}, checked.seed
        self.preset, self.image_size, self.backbone, self.teachers = preset, image_size, backbone, teachers

    def plan(self, inputs: Inputs, earlier: Record | None, val_per_class: int, run: Run) -> Recipe:
        """Give `inputs` the first stage's backbone, and fit what the user did not set to it and the data.

        `earlier` is the `Recipe.record` of the run that is being resumed, if any.
        """
        version = earlier["presets"] if earlier else presets.VERSION
        size = inputs.given.train.native_size
        preset = self._preset(size, version)
        with seeded(self.seed, run.world.device):
            teachers = [open_teacher(source, self.image_size or size) for source in self.teachers]
        start = self.backbone
        if start is None and teachers and self.changes.keys().isdisjoint(_LAYOUT):
            start = teachers[0] if network_kind(teachers[0]) == "resnet12" else None
        if start is None and preset.image_size:
            size = min(size, preset.image_size)
        defaults = (preset.student,) if teachers else preset.stages
        stages = [self._changed(stage, defaults[-1].epochs) for stage in defaults]
        with seeded(stages[0].seed, run.world.device):
            inputs.start_from(first_network(stages[0], start), self.image_size, size)
        inputs.keep_pixels(val_per_class, run.progress)
        if inputs.is_current:
            self._refuse_unused(stages, defaults[0], inputs.backbone)
        stages = self._with_rates(stages, defaults, inputs.backbone) if inputs.is_current else stages
        stages = self._keeping_classes_apart(stages, inputs, run.progress)
        inputs.backbone = inputs.backbone.with_options(stages=1, mirror=stages[-1].mirror)
        return Recipe(stages, start, teachers, version)

    def _preset(self, data_size: int, version: int) -> Preset:
        small, large = PRESETS[self.preset]
        preset = small if is_cifar_sized(data_size) else large
        if version == 1 and self.preset in presets.VERSION_1:
            return Preset((presets.VERSION_1[self.preset],), preset.student)
        return preset

    def _changed(self, stage: PretrainSettings, last_epochs: float) -> PretrainSettings:
        """A change applies to every stage. `epochs` is the last stage's, and the others scale with it."""
        changes: Record = self.changes | {"seed": self.seed + stage.seed}
        if "epochs" in changes:
            changes["epochs"] = max(changes["epochs"] * (stage.epochs / last_epochs), MIN_EPOCHS)
        return replace(stage, **changes)

    def _with_rates(
        self, stages: Sequence[PretrainSettings], defaults: Sequence[PretrainSettings], backbone: Backbone
    ) -> list[PretrainSettings]:
        """`learning_rate` is the first stage's, and the others scale with it."""
        rates = [_default_rate(*pair, backbone) for pair in zip(stages, defaults, strict=True)]
        if "learning_rate" in self.changes:
            rates = [self.changes["learning_rate"] * (rate / rates[0]) for rate in rates]
        return [replace(stage, learning_rate=rate) for stage, rate in zip(stages, rates, strict=True)]

    def _refuse_unused(
        self, stages: Sequence[PretrainSettings], defaults: PretrainSettings, backbone: Backbone
    ) -> None:
        first, *others = (_unused(stage, backbone) for stage in stages)
        reasons = {name: why for name, why in first.items() if all(name in other for other in others)}
        if self.backbone is not None:
            reasons |= dict.fromkeys(_LAYOUT, "the backbone that you gave is used as it is")
        if self.teachers:
            reasons["label_smoothing"] = "a student learns from its teachers, and not from the labels"
        refuse_unused(self.changes, defaults, reasons)

    def _keeping_classes_apart(
        self, stages: list[PretrainSettings], inputs: Inputs, progress: bool
    ) -> list[PretrainSettings]:
        """Leave out the flips and rotations that would merge two classes, unless the user asked for them."""
        if inputs.merges_classes(MIRROR, progress):
            mirror = self.changes.get("mirror", False)
            stages = [replace(stage, mirror=mirror, flips=bool(stage.flips)) for stage in stages]
        rotates = any(stage.all_turns for stage in stages) and "all_turns" not in self.changes
        if rotates and inputs.merges_classes(ROTATION, progress):
            stages = [replace(stage, all_turns=False) for stage in stages]
        return stages


def first_network(settings: PretrainSettings, start: BackboneSource | None) -> BackboneSource:
    return ResNet12(settings.widths, settings.pooling) if start is None else start


def open_teacher(source: BackboneSource, data_size: int) -> Backbone:
    return open_backbone(source, None, data_size).float().with_options(stages=1, mirror=False)


def _unused(settings: PretrainSettings, backbone: Backbone) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if settings.all_turns and settings.turned_share:
        reasons["turned_share"] = "all_turns shows every image in all four rotations"
    if settings.small_share and not can_halve(backbone):
        reasons["small_share"] = "only a ResNet-12 at 32 px or more can start on images of half the size"
    if not shift_in_pixels(settings, backbone):
        reasons["reflect"] = "images are not padded when shift is 0"
    return reasons


def _default_rate(stage: PretrainSettings, default: PretrainSettings, backbone: Backbone) -> float:
    """The preset's rate, unless the optimiser changes to or from AdamW, whose rate is far lower."""
    optimizer = "adamw" if _muon_is_idle(stage, backbone) else stage.optimizer
    suits = (optimizer == "adamw") == (default.optimizer == "adamw")
    return default.learning_rate if suits else _USUAL_RATES[optimizer]


def _muon_is_idle(settings: PretrainSettings, backbone: Backbone) -> bool:
    """Whether "muon" leaves all of this network to AdamW."""
    return settings.optimizer == "muon" and not backbone.adapter.scale_free


def as_version_1_ran(settings: PretrainSettings, backbone: Backbone) -> PretrainSettings:
    """A run from before version 2 ignored `learning_rate` when Muon had nothing to train."""
    idle = _muon_is_idle(settings, backbone)
    return replace(settings, learning_rate=_USUAL_RATES["adamw"]) if idle else settings
