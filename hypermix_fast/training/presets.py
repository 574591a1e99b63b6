"""The recipes that `pretrain` knows by name. docs/training.md lists their values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hypermix_fast.training.pretrain_settings import PretrainSettings


@dataclass(frozen=True)
class Preset:
    """One stage trains a network on the labels. Of several, the last is a student and the rest its teachers.

    The student starts from the first teacher's weights. A stage's `seed` is added to the run's.
    """

    stages: tuple[PretrainSettings, ...]
    student: PretrainSettings  # the only stage when the user gives the teachers
    image_size: int | None = None  # A new ResNet-12 works at no more than this, unless the user gives a size.


class BySize(NamedTuple):
    """A preset for data of CIFAR's size, and one for larger images."""

    small: Preset
    large: Preset


def _distilled(*stages: PretrainSettings, image_size: int | None = None) -> Preset:
    return Preset(stages, stages[-1], image_size)


def _student(network: PretrainSettings, epochs: float, batch_size: int) -> PretrainSettings:
    """The recipe for distillation. A new student gets the layout of `network`."""
    return PretrainSettings(
        widths=network.widths,
        pooling=network.pooling,
        epochs=epochs,
        batch_size=batch_size,
        optimizer="adamw",
        learning_rate=0.002,
        all_turns=False,
        turned_share=1 / 6,
        mixup=0.5,
        reflect=True,
        mirror=True,
        validations=1,
    )


PAPER = PretrainSettings()

# A run records the version of the presets that it began with, and is resumed with the same values.
VERSION = 2
# Never change these: they are version 1, in which a preset was one stage at every image size.
FIRST_QUICK = PretrainSettings(
    widths=(32, 64, 128, 256),
    pooling="early",
    epochs=3.5,
    batch_size=128,
    optimizer="muon",
    learning_rate=0.08,
    all_turns=False,
    small_share=0.5,
    label_smoothing=0.15,
    shift=0.5,
    reflect=True,
    jitter=0.0,
    mirror=True,
    validations=1,
)
FIRST_BEST = replace(
    FIRST_QUICK,
    widths=(48, 96, 192, 384),
    epochs=88,
    batch_size=256,
    turned_share=0.5,
    label_smoothing=0.1,
    shift=0.75,
    jitter=0.2,
)
VERSION_1 = {"quick": FIRST_QUICK, "best": FIRST_BEST, "paper": PAPER}

_QUICK = Preset((replace(FIRST_QUICK, epochs=4),), _student(FIRST_QUICK, 20, 128))
_QUICK_LARGE = Preset((replace(FIRST_QUICK, epochs=5, small_share=0.6),), _QUICK.student)
_BEST = _distilled(
    replace(FIRST_BEST, epochs=44, small_share=0.6, turned_share=0.375),
    replace(
        FIRST_BEST,
        widths=(32, 80, 160, 320),
        epochs=54,
        small_share=0.6,
        turned_share=0.0,
        label_smoothing=0.0,
        mixup=0.5,
        jitter=0.3,
        seed=1000,
    ),
    replace(_student(FIRST_BEST, 50, 256), optimizer="muon", learning_rate=0.04),
)
_BEST_LARGE = Preset(
    (replace(FIRST_BEST, epochs=96, small_share=0.65, shift=1.0, jitter=0.3),), _BEST.student, image_size=64
)
_RECORD = _distilled(
    PAPER,
    replace(FIRST_BEST, widths=PAPER.widths, epochs=200, batch_size=512, small_share=0.3, seed=1000),
    replace(PAPER, pooling="early", epochs=100, schedule="cosine", cutout=0.5, mixup=0.5, seed=2000),
    _student(PAPER, 280, 512),
)
_PAPER = Preset((PAPER,), _RECORD.student)

PRESETS = {
    "quick": BySize(_QUICK, _QUICK_LARGE),
    "best": BySize(_BEST, _BEST_LARGE),
    "record": BySize(_RECORD, _RECORD),
    "paper": BySize(_PAPER, _PAPER),
}
