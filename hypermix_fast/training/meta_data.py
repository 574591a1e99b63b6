"""Which images of a split meta-training learns from, validates on, and keeps aside."""

from contextlib import suppress

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Indices
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.decoded import decode_once
from hypermix_fast.training.fields import with_changes
from hypermix_fast.training.holdout import Splits, at_most, spread_rows
from hypermix_fast.training.meta import episode_sampler
from hypermix_fast.training.settings import TrainSettings
from hypermix_fast.training.validation import SPARE_IMAGES, Validation

VALIDATION_PER_CLASS = 150
_SMALLER_EPISODES = (5, 4), (5, 2), (3, 2), (2, 2), (2, 1), (1, 1)  # shots and queries, from the default down
_SPARE_SHARE, _SPARE_PER_CLASS = 6, 5  # at most one image in six, and five of a class


def validation_per_class(settings: TrainSettings) -> int:
    return max(VALIDATION_PER_CLASS, _two_episodes(settings))


def _two_episodes(settings: TrainSettings) -> int:
    return 2 * (settings.n_shot + settings.n_query)


def fills_episodes(images: ImageSet, settings: TrainSettings) -> bool:
    with suppress(InputError):
        episode_sampler(images, settings)
        return True
    return False


def fit_episodes(choices: list[Splits], settings: TrainSettings) -> tuple[list[Splits], dict[str, int]]:
    """The largest episodes that the best choice can fill, and the choices that can fill those.

    If no choice with validation can fill any, only the last choice is left.
    """
    for best in choices[:-1]:
        for n_shot, n_query in _SMALLER_EPISODES:
            sizes = {"n_shot": n_shot, "n_query": n_query}
            smaller = with_changes(settings, sizes)
            if _can_run(best, smaller):
                return [*(each for each in choices[:-1] if _can_run(each, smaller)), choices[-1]], sizes
    return choices[-1:], {}


def _can_run(splits: Splits, settings: TrainSettings) -> bool:
    assert splits.val
    with suppress(InputError):
        Validation(splits.val, settings.n_way, settings.n_shot)
        return fills_episodes(splits.train, settings)
    return False


def base_data(
    backbone: Backbone, splits: Splits, settings: TrainSettings, progress: bool, *, needs_spare: bool
) -> BaseData:
    """With `needs_spare`, a few images are taken out of training if there are no spare ones already.

    Only images that training never saw can show what new images of the training classes will score.
    """
    train, spare = splits.train, splits.spare
    if settings.images_per_class:
        used = spread_rows(train, max(settings.images_per_class, _two_episodes(settings)))
        train, spare = train.select(used), spare or _unused(train, used, backbone)
    if needs_spare and not spare and (aside := _unused(train, _all_but_a_few(train, settings), backbone)):
        rest = train.select(np.flatnonzero(~np.isin(train.rows, aside.rows)))
        if fills_episodes(rest, settings):
            train, spare = rest, aside
    val = splits.val and at_most(splits.val, validation_per_class(settings))
    if settings.mix_space == "input":
        train = decode_once(train, backbone.resize, progress)
    if val and settings.finetune:
        val = decode_once(val, backbone.resize, progress)
    return BaseData(backbone, train, val, progress, settings.precision, spare)


def _all_but_a_few(images: ImageSet, settings: TrainSettings) -> Indices:
    sizes = np.bincount(images.labels)
    most = min(_SPARE_PER_CLASS, max(1, SPARE_IMAGES // len(sizes)))
    few = np.minimum(sizes // _SPARE_SHARE, sizes - settings.n_shot - settings.n_query).clip(0, most)
    return spread_rows(images, (sizes - few)[images.labels])


def _unused(images: ImageSet, used: Indices, backbone: Backbone) -> ImageSet | None:
    """The images outside `used`, from the classes that are new to the backbone."""
    seen = set(backbone.history.get("training_classes", ()))
    left = np.array([name not in seen for name in images.classes])[images.labels]
    left[used] = False
    return images.select(np.flatnonzero(left)) if left.any() else None
