"""The settings of meta-training. A method of the paper is a choice among them."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.models.backbone import is_cifar_sized
from hypermix_fast.models.heads import HEADS
from hypermix_fast.ops import Score
from hypermix_fast.ops.backend import BACKENDS, Backend
from hypermix_fast.ops.mixing import Beta, check_beta

METHODS = {
    "plain": set(),
    "oe": {"oe"},
    "oec": {"oec"},
    "parammix": {"parammix"},
    "ooemix": {"ooemix"},
    "hypermix": {"parammix", "ooemix"},
}
PRECISIONS = ("auto", "fp32", "bf16")
_ADAMW_RATE = 2e-4


@dataclass(frozen=True)
class TrainSettings:
    """The defaults are the "default" preset. docs/training.md describes each."""

    head: str = "residual"
    method: str = "hypermix"
    score: Score | None = None
    n_way: int = 5
    n_shot: int = 5
    n_query: int = 4
    steps: int = 800
    episodes_per_step: int = 4
    optimizer: str = "adamw"
    learning_rate: float = _ADAMW_RATE
    finetune: bool = False
    mix_space: str = "feature"
    param_mix: Beta = (2.0, 5.0)
    ooe_mix: Beta = (20.0, 20.0)
    outlier_weight: float = 1.0
    shrinkage: float = 2.0
    stages: int | None = None
    mirror: bool | None = None
    images_per_class: int | None = 150
    precision: str = "auto"
    backend: Backend = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("head", self.head, HEADS)
        check_choice("optimizer", self.optimizer, ("adamw", "sgd"))
        check_choice("mix_space", self.mix_space, ("input", "feature"))
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("backend", self.backend, BACKENDS)
        for name in self._method_names():
            check_choice("method", name, METHODS)
        for name in ("steps", "learning_rate", "outlier_weight", "seed"):
            check_range(name, getattr(self, name), 0)
        for name in ("episodes_per_step", "stages", "images_per_class"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1)
        check_beta("param_mix", self.param_mix)
        check_beta("ooe_mix", self.ooe_mix)
        check_range("shrinkage", self.shrinkage, 1e-6)
        if self.finetune and self.mix_space == "feature":
            raise InputError("feature space uses cached features, so it cannot fine-tune: use input space")

    @property
    def parts(self) -> set[str]:
        """Methods combine with a plus sign, as in "hypermix+oe"."""
        return {part for name in self._method_names() for part in METHODS[name]}

    def _method_names(self) -> list[str]:
        return self.method.lower().replace("-", "").replace("_", "").split("+")


def train_settings(preset: str, image_size: int, changes: dict[str, Any]) -> TrainSettings:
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
    # ProtoNet has no parameters of its own, so training it means training the backbone. Its logits are
    # unscaled distances, whose gradients are large enough for the paper's SGD to diverge.
    if changes.get("head") == "protonet" and changes.get("steps") != 0:
        changes = {"finetune": True, "optimizer": "adamw", "learning_rate": _ADAMW_RATE} | changes
    if changes.get("finetune"):
        changes = {"mix_space": "input"} | changes
    if changes.get("mix_space") == "input":
        changes = {"images_per_class": None} | changes
    return with_changes(base, changes)


Settings = TypeVar("Settings")


def with_changes(settings: Settings, changes: dict[str, Any]) -> Settings:
    names = [field.name for field in fields(settings)]  # type: ignore[arg-type]
    for name in changes:
        check_choice("a setting", name, names)
    return replace(settings, **changes)  # type: ignore[type-var]
