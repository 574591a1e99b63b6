"""Opening the split that a command needs, from data in any form."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.data.sets import cifar
from hypermix_fast.data.sets.datasets import from_dataset
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.layouts import WHOLE, Layout, find_layout
from hypermix_fast.data.sets.split_names import meaning_of_eval, split_of


class Indexable(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


DataSource: TypeAlias = StrPath | ImageSet | tuple[Any, Any] | Indexable | Mapping[str, Any]


def open_split(data: DataSource, split: str = "test") -> ImageSet:
    """Open one split. Data that has no splits gives all of its classes.

    Args:
        data: A folder, an archive, a CSV list, a pickle, "cifar-fs", an `ImageSet`, an `(images, labels)`
            pair, a Dataset of `(image, label)`, or a mapping from split names to any of these.
        split: "train", "val" or "test".
    """
    split, layout = _split_name(split), layout_of(data)
    if WHOLE in layout.splits:
        return layout.splits[WHOLE]()
    images = _open(layout, split, data)
    if split == "train":
        return replace(images, novel=False)
    if layout.disjoint or "train" not in layout.splits:
        return images
    try:
        return _compared(images, layout.splits["train"]())
    except InputError:  # This split is usable even if the training split is not.
        return images


def open_training(
    data: DataSource, seed: int = 0, min_classes: int = 6, seen: Collection[str] = ()
) -> tuple[ImageSet, ImageSet | None]:
    """Open the training and validation splits.

    If the data has no validation split, a fifth of the training classes are held out as one.

    Args:
        data: Data of any kind that `open_split` takes.
        seed: Picks the classes to hold out.
        min_classes: The fewest classes that each side needs. With 0 nothing is held out, and the second set
            is None if the data has no validation split.
        seen: The names of classes that the backbone was trained on. They are held out only if there are too
            few others.
    """
    check_range("min_classes", min_classes, 0)
    check_range("the seed", seed, 0)
    layout = layout_of(data)
    train = replace(_open(layout, WHOLE if WHOLE in layout.splits else "train", data), novel=False)
    if "val" in layout.splits:
        return train, _compared(layout.splits["val"](), train)
    if not min_classes:
        return train, None
    count = len(train.classes)
    if count < 2 * min_classes:
        raise InputError(
            f"the data has {count:,} classes and no validation split, but needs {2 * min_classes:,}: "
            f"{min_classes:,} to train on and {min_classes:,} to hold out for validation"
        )
    order = np.random.default_rng(seed).permutation(count).tolist()
    chosen = sorted(order, key=lambda label: train.classes[label] in seen)[
        : max(min_classes, round(count / 5))
    ]
    held = np.isin(train.labels, chosen)
    return train.select(np.flatnonzero(~held)), replace(train.select(np.flatnonzero(held)), novel=True)


def _split_name(name: str) -> str:
    split = split_of(str(name)) or name
    check_choice("the split", split, ("train", "val", "test"))
    return split


def _open(layout: Layout, split: str, data: DataSource) -> ImageSet:
    if split not in layout.splits:
        name = data if is_path(data) else "the data"
        raise InputError(f"{name} has no {split} split, only {' and '.join(layout.splits)}")
    return layout.splits[split]()


def _compared(images: ImageSet, train: ImageSet) -> ImageSet:
    """Mark a split as not novel if it shares a class name with the training split."""
    if images.named and train.named:
        shared = not set(images.classes).isdisjoint(train.classes)
    else:
        # Splits often number their own classes from zero, so only an identical numbering counts.
        shared = images.classes == train.classes
    return replace(images, novel=images.novel and not shared)


def layout_of(data: Any) -> Layout:
    """The splits of data of any kind, none of which is opened yet."""
    if is_path(data):
        path = Path(data).expanduser()
        return find_layout(cifar.download() if str(data) == "cifar-fs" and not path.exists() else path)
    if isinstance(data, Mapping):
        meaning = {name: split_of(str(name)) for name in data}
        evaluation = meaning_of_eval(meaning.values())
        splits = {evaluation if meaning[name] == "eval" else _split_name(name): data[name] for name in data}
        if not splits or len(splits) < len(data):
            raise InputError(f"a mapping must name each of its splits once, not {list(data)}")
        return Layout({name: partial(_entry, source, name) for name, source in splits.items()})
    return Layout({WHOLE: partial(_in_memory, data)})


def _entry(source: Any, split: str) -> ImageSet:
    return _open(layout := layout_of(source), WHOLE if WHOLE in layout.splits else split, source)


def _in_memory(data: Any) -> ImageSet:
    if isinstance(data, ImageSet):
        return data
    # A list of two (image, label) tuples is a data set, and not a pair of images and labels.
    listed = isinstance(data, list) and len(data) == 2 and not isinstance(data[0], tuple)
    if listed or (isinstance(data, tuple) and len(data) == 2):
        return ImageSet.from_arrays(*data)
    return from_dataset(data)
