"""The settings of one pretraining run."""

from dataclasses import dataclass

from hypermix_fast.common.errors import check_choice, check_range
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.resnet12 import Pooling
from hypermix_fast.training.fields import PRECISIONS, convert_fields
from hypermix_fast.training.objective import crop_padding

WAYS, SHOTS = 5, 5  # of the validation episodes
MIN_EPOCHS = 1e-6
_SMALLEST_HALVED = 32


@dataclass(frozen=True)
class PretrainSettings:
    """The defaults are the paper's. docs/training.md describes each field."""

    widths: tuple[int, ...] = (64, 160, 320, 640)
    pooling: Pooling = "average"
    epochs: float = 200
    batch_size: int = 64
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    schedule: str | None = None
    all_turns: bool = True
    turned_share: float = 0.0
    small_share: float = 0.0
    label_smoothing: float = 0.0
    shift: float = 1.0
    reflect: bool = False
    jitter: float = 0.4
    cutout: float = 0.0
    mixup: float = 0.0
    mirror: bool = False
    flips: bool | None = None
    validations: int = 20
    precision: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        convert_fields(self)
        check_choice("optimizer", self.optimizer, ("sgd", "muon", "adamw"))
        if self.schedule is not None:
            check_choice("schedule", self.schedule, ("steps", "linear", "cosine"))
        check_choice("precision", self.precision, PRECISIONS)
        check_range("seed", self.seed, 0, 2**62)
        check_range("epochs", self.epochs, MIN_EPOCHS, 10**6)
        for name, low in {"batch_size": 2, "learning_rate": 0, "validations": 1}.items():
            check_range(name, getattr(self, name), low)
        for name in ("turned_share", "small_share", "label_smoothing", "shift", "jitter", "cutout", "mixup"):
            check_range(name, getattr(self, name), 0, 1)


def can_halve(backbone: Backbone) -> bool:
    return backbone.adapter.any_size and backbone.image_size >= _SMALLEST_HALVED


def shift_in_pixels(settings: PretrainSettings, backbone: Backbone) -> int:
    return round(settings.shift * crop_padding(backbone.image_size))
