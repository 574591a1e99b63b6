"""The settings of meta-training. Each method of the paper is a choice of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.models.backbone import is_cifar_sized
from hypermix_fast.models.heads import ADAMW_RATE, HeadSource, ResidualHead, head_class, head_name
from hypermix_fast.ops import Score
from hypermix_fast.ops.backend import BACKENDS, Backend
from hypermix_fast.ops.mixing import Beta, check_beta
from hypermix_fast.training.fields import PRECISIONS, convert_fields, with_changes

METHODS = {
    "plain": set(),
    "oe": {"oe"},
    "oec": {"oec"},
    "parammix": {"parammix"},
    "ooemix": {"ooemix"},
    "hypermix": {"parammix", "ooemix"},
}
# The settings that validation chooses by default, each with the value that leaves the trained head as it is.
TUNED = {"strength": 1.0, "base_correction": 0.0}
_USED_ONLY_BY_STEPS = (
    *("method", "n_query", "episodes_per_step", "optimizer", "learning_rate", "mix_space", "flips"),
    *("param_mix", "ooe_mix", "outlier_weight", "backend"),
)


@dataclass(frozen=True)
class TrainSettings:
    """The defaults are the "default" preset. docs/training.md describes each field."""

    head: HeadSource = "residual"
    method: str = "hypermix"
    score: Score | None = None
    n_way: int = 5
    n_shot: int = 5
    n_query: int = 4
    steps: int = 800
    episodes_per_step: int = 4
    optimizer: str = "adamw"
    learning_rate: float = ADAMW_RATE
    finetune: bool = False
    mix_space: str = "feature"
    param_mix: Beta = (2.0, 5.0)
    ooe_mix: Beta = (20.0, 20.0)
    outlier_weight: float = 1.0
    shrinkage: float = 2.0
    strength: float | None = None
    base_correction: float | None = None
    stages: int | None = None
    mirror: bool | None = None
    flips: bool | None = None
    images_per_class: int | None = 150
    precision: str = "auto"
    backend: Backend = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        convert_fields(self)
        head_class(self.head)
        check_choice("optimizer", self.optimizer, ("adamw", "sgd"))
        check_choice("mix_space", self.mix_space, ("input", "feature"))
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("backend", self.backend, BACKENDS)
        for name in self._method_names():
            check_choice("method", name, METHODS)
        for name in ("steps", "learning_rate", "outlier_weight"):
            check_range(name, getattr(self, name), 0)
        for name in ("episodes_per_step", "stages", "images_per_class"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1)
        for name in ("param_mix", "ooe_mix"):
            beta = getattr(self, name)
            if not isinstance(beta, tuple | list) or not all(isinstance(value, Real) for value in beta):
                raise InputError(f"{name} must be two positive numbers, not {beta!r}")
            check_beta(name, getattr(self, name))
        check_range("seed", self.seed, 0, 2**62)
        check_range("shrinkage", self.shrinkage, 1e-6)
        for name in TUNED:
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 0, 1)
        if self.finetune and self.mix_space == "feature":
            raise InputError(
                'mix_space="feature" trains on features that are computed once, so it cannot fine-tune the '
                'backbone: use mix_space="input"'
            )

    @property
    def parts(self) -> set[str]:
        """The techniques that `method` switches on. Methods combine with a plus sign, as in "hypermix+oe"."""
        return {part for name in self._method_names() for part in METHODS[name]}

    @property
    def exposes_outliers(self) -> bool:
        """Whether the loss scores unmixed images from outside the episode."""
        return head_class(self.head).has_unknown_logit or bool(self.parts & {"oe", "oec"})

    def _method_names(self) -> list[str]:
        return self.method.lower().replace("-", "").replace("_", "").split("+")


def train_settings(preset: str, image_size: int, changes: Mapping[str, Any]) -> TrainSettings:
    """A preset with `changes` applied. The paper's differs between CIFAR-FS and miniImageNet (Table 4)."""
    check_choice("the preset", preset, ("default", "paper"))
    base = TrainSettings()
    if preset == "paper":
        cifar = is_cifar_sized(image_size)
        base = TrainSettings(
            head="mlp",
            n_query=2,
            steps=50 * 200,
            optimizer="sgd",
            learning_rate=1e-3,
            mix_space="input",
            param_mix=(2.0, 5.0) if cifar else (0.1, 10.0),
            ooe_mix=(20.0, 20.0) if cifar else (10.0, 10.0),
            stages=1,
            mirror=False,
            images_per_class=None,
        )
    if changes.get("steps") != 0:
        changes = {**head_class(changes.get("head", base.head)).training_defaults, **changes}
    if changes.get("finetune"):
        changes = {"mix_space": "input", **changes}
    if changes.get("mix_space") == "input":
        changes = {"images_per_class": None, **changes}
    return with_changes(base, changes)


def unused_settings(settings: TrainSettings, trains: bool) -> dict[str, str]:
    """The settings that this run ignores, each with the reason. `trains`: it has parameters to train."""
    head, name, reasons = head_class(settings.head), head_name(settings.head), {}
    if "parammix" not in settings.parts:
        reasons["param_mix"] = f"method {settings.method!r} does not include parammix"
    if "ooemix" not in settings.parts:
        reasons["ooe_mix"] = f"method {settings.method!r} does not include ooemix"
    if "oe" not in settings.parts and not head.has_unknown_logit:
        reasons["outlier_weight"] = f"method {settings.method!r} does not include oe"
    if not head.whitens:
        reasons["shrinkage"] = f"the {name} head does not whiten its features"
    if head is not ResidualHead:
        reasons |= dict.fromkeys(TUNED, "only the built-in residual head has that setting")
    elif not settings.steps:
        reasons["strength"] = "the hypernetwork is not trained when steps is 0"
    if settings.mix_space == "feature" and settings.flips:
        reasons["flips"] = 'images are augmented only with mix_space="input"'
    if settings.steps and not trains:
        unused = ["steps", *_USED_ONLY_BY_STEPS, *([] if head.whitens else ["images_per_class", "precision"])]
        reason = f"the {name} head has nothing to train. With finetune=True the backbone would be trained"
        reasons |= dict.fromkeys(unused, reason)
    return reasons
