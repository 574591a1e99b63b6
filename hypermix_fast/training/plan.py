"""What both commands settle before they train: the backbone, the splits, and the identity of the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from hypermix_fast.common.errors import printable
from hypermix_fast.common.progress import note
from hypermix_fast.data import RESIZE_RULE, DataSource, Resize
from hypermix_fast.models.sources import BackboneSource, history_of, open_start, trained_classes
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.decoded import decode_once
from hypermix_fast.training.holdout import at_most, open_splits
from hypermix_fast.training.run import VERSION, Record, Run, describe_backbone, describe_data
from hypermix_fast.training.symmetry import MIRROR, ROTATION, merging_transforms
from hypermix_fast.training.validation import Validation

Result = TypeVar("Result")

_NOTES = {
    MIRROR: "Some classes are mirror images of each other, so flips and mirror averaging are off by default",
    ROTATION: "Some classes are rotations of each other, so the rotation loss is off by default",
}


class Inputs:
    """The data of a run, and after `start_from` its backbone.

    `models` are those that the run learns from, whose training classes must stay out of its validation.
    `earlier` is the identity of the run that is being resumed, if any. What that run decided stays decided.
    One from before version 2 also keeps its resize rule and its splits, so its result does not change.
    """

    def __init__(
        self,
        data: DataSource,
        models: Sequence[BackboneSource | None],
        seed: int,
        min_classes: int,
        earlier: Record | None,
        lenient: bool = False,
    ) -> None:
        seen = [name for model in models for name in trained_classes(model)]
        self.given, self.choices = open_splits(data, seed, min_classes, seen, lenient)
        self._fingerprints = describe_data(self.given.train, self.given.val)
        self.version = earlier["version"] if earlier else VERSION
        self.merged_by: list[str] | None = earlier["merged_by"] if earlier else None
        recorded = history_of(models[0]).get("settings", {})
        if not earlier and self._fingerprints.items() <= recorded.items():
            self.merged_by = recorded.get("merged_by")  # The backbone's run checked this data.
        self._rule = earlier.get("resize", RESIZE_RULE) if earlier else RESIZE_RULE
        if not self.is_current:
            self.choices = [self.given]

    def start_from(
        self, source: BackboneSource, image_size: int | None, data_size: int | None = None
    ) -> None:
        """Take a copy of `source` as the backbone. `data_size` replaces the side of the data's images."""
        # The model as it was given. It shares its network with `backbone`.
        self.start = open_start(source, image_size, data_size or self.given.train.native_size).float()
        backbone = self.start.backbone
        self.backbone = backbone.with_options(image_size=Resize(backbone.image_size, self._rule))
        # Pretraining draws its classifier's weights after the network's, from the same seed.
        self.random_state = torch.get_rng_state()

    @property
    def is_current(self) -> bool:
        return bool(self.version == VERSION)

    def check_validation(self, n_way: int, n_shot: int) -> None:
        """Refuse a validation split whose classes are too few or too small, before any image is decoded."""
        assert self.given.val
        Validation(self.given.val, n_way, n_shot)

    def keep_pixels(self, val_per_class: int, progress: bool) -> None:
        """Decode each split at most once. Nothing is read until it is needed."""
        resize = self.backbone.resize
        self.choices = [
            replace(
                splits,
                train=decode_once(splits.train, resize, progress),
                val=splits.val and decode_once(at_most(splits.val, val_per_class), resize, progress),
            )
            for splits in self.choices
        ]

    def merges_classes(self, transform: str, progress: bool) -> bool:
        """Whether this transform, MIRROR or ROTATION, turns one of the classes into another."""
        if self.merged_by is None:
            first = self.choices[0]
            self.merged_by = merging_transforms([first.train, first.val], self.backbone.resize)
        if transform in self.merged_by:
            note(_NOTES[transform], progress)
        return transform in self.merged_by

    def note_split(self, data: BaseData, progress: bool) -> None:
        """Say so if the splits are not what the data offered."""
        if small := self.given.too_small:
            note(f"Left out, as too small for an episode: {printable(', '.join(small))}", progress)
        if data.val is None:
            note(
                "Training without validation: too few classes are left that neither this run nor the "
                "backbone learns from. To get figures, add a validation split with three other classes",
                progress,
            )
        elif missing := len(set(self.given.train.classes) - set(data.train.classes)):
            note(f"{missing} training classes are held out for validation, which needs new classes", progress)

    def identity(self, command: str, settings: Record) -> Record:
        """Everything that decides the result. A run resumes only if all of it is the same."""
        inputs = describe_backbone(self.backbone) | self._fingerprints
        return {
            "command": command,
            **settings,
            **inputs,
            "merged_by": self.merged_by,
            "version": self.version,
        }


def begin(run: Run, plan: Callable[[Record | None], tuple[Record, Result]]) -> Result:
    """Start or resume a run. `plan(earlier)` returns its identity, and whatever else the caller needs."""
    identity, result = plan(run.earlier)
    if run.replaces_earlier(identity):
        identity, result = plan(None)
    run.begin(identity)
    return result
