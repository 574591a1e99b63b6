"""Choosing validation images that neither this run nor its backbone learns from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hypermix_fast.data import DataSource, ImageSet, open_training
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import Hashes, find_among, group_copies
from hypermix_fast.evaluation.pool import seen_classes

# The smallest episode has two known classes and an unknown one, which must supply four queries.
MIN_CLASSES, _MIN_IMAGES = 3, 4


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet | None
    spare: ImageSet | None = None  # more images of the training classes, which the run does not learn from
    too_small: Sequence[str] = ()  # the classes that were left out
    offered: bool = False  # the data came with a validation split


def open_splits(
    data: DataSource, seed: int, min_classes: int, seen: Collection[str], lenient: bool = False
) -> tuple[Splits, list[Splits]]:
    """The splits as the data has them, and the splits to try in order, with trained classes left out by name.

    The first choice is the data's validation split. The next is to hold classes out of training. The last is
    no validation at all. `seen` names the classes that the backbone has trained on. With `lenient`, classes
    that are too small for any episode are left out, and too few classes are no error.
    """
    whole, val = open_training(data, seed, 0)
    too_small: list[str] = []
    if lenient:
        too_small = _tiny_classes(whole) + (_tiny_classes(val) if val else [])
        whole, val = _without_tiny_classes(whole), val and _without_tiny_classes(val)
    train, offered = whole, val is not None
    if val is None and not (lenient and len(whole.classes) < 2 * min_classes):
        train, val = open_training(whole, seed, min_classes, seen)
    # Numbers say nothing about a class in another data set, so there only the images can tell.
    named = {name for name in seen if not name.isdigit()}
    choices, spare = [], None
    if val:
        shared = set() if val.novel else set(val.classes) & set(train.classes)
        spare, fresh = of_classes(val, shared), of_classes(val, set(val.classes) - shared - named)
        if fresh and (len(fresh) == len(val) or len(fresh.classes) >= MIN_CLASSES):
            choices.append(Splits(train, fresh, spare))
    if held := _hold_out(whole, seed, min_classes, seen, named):
        rest = of_classes(whole, set(whole.classes) - set(held.classes))
        assert rest
        choices.append(Splits(rest, held, spare))
    return Splits(train, val, too_small=too_small, offered=offered), [*choices, Splits(whole, None, spare)]


def _tiny_classes(images: ImageSet) -> list[str]:
    """The classes that are too small for an episode, if enough others remain for one."""
    tiny = np.flatnonzero(np.bincount(images.labels) < _MIN_IMAGES)
    return [images.classes[label] for label in tiny] if len(images.classes) - len(tiny) >= MIN_CLASSES else []


def _without_tiny_classes(images: ImageSet) -> ImageSet:
    return of_classes(images, set(images.classes) - set(_tiny_classes(images))) or images


def _hold_out(
    images: ImageSet, seed: int, min_classes: int, avoided: Collection[str], barred: Collection[str]
) -> ImageSet | None:
    """A fifth of the classes, or `min_classes` if that is more, but leaving `min_classes` to train on."""
    count = len(images.classes)
    wanted = max(0, min(max(min_classes, round(count / 5)), count - min_classes))
    names = [images.classes[label] for label in np.random.default_rng(seed).permutation(count)]
    chosen = sorted((name for name in names if name not in barred), key=avoided.__contains__)[:wanted]
    held = of_classes(images, chosen)
    return replace(held, novel=True) if held and len(chosen) >= MIN_CLASSES else None


def unseen_rows(val: ImageSet, hashes: Hashes, learned: Hashes, min_images: int) -> Indices | None:
    """The validation images that are safe to use, or None if they are too few for an episode.

    Copies of `learned` images go, with their whole class if they are many. Copies within `val` count once.
    """
    seen, count = find_among(hashes, learned, val.labels), len(val.classes)
    trained = seen_classes(val.labels, seen)
    keep = ~seen & ~trained[val.labels] & (group_copies(hashes, val.labels) == np.arange(len(val)))
    usable = np.bincount(val.labels[keep], minlength=count) >= max(min_images, _MIN_IMAGES)
    return np.flatnonzero(keep & usable[val.labels]) if usable.sum() >= MIN_CLASSES else None


def of_classes(images: ImageSet, names: Collection[str]) -> ImageSet | None:
    """The images of these classes, or None if there are none."""
    rows = np.flatnonzero(np.array([name in names for name in images.classes])[images.labels])
    return images.select(rows) if len(rows) else None


def spread_rows(images: ImageSet, per_class: int | Indices) -> Indices:
    """Up to `per_class` rows of each class, evenly spaced through it. An array gives each image its limit."""
    sizes = np.bincount(images.labels)[images.labels]
    place = np.arange(len(images)) - np.searchsorted(images.labels, images.labels)
    return np.flatnonzero(place * per_class % sizes < per_class)


def at_most(images: ImageSet, per_class: int | None) -> ImageSet:
    """Keep up to `per_class` images of each class, or all for None."""
    return images if per_class is None else images.select(spread_rows(images, per_class))
